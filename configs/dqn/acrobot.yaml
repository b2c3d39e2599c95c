# Double, dueling DQN with priorities and 3-step returns swings up Acrobot-v1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: Acrobot-v1
    total_timesteps: 80_000
    net_arch: [128, 128]
    double: true
    dueling: true
    memory:
      n_steps: 3
      prioritized: true
    learning_rate: [6.3e-4, 1.0e-4]
    batch_size: 128
    buffer_size: 50_000
    learning_starts: 1000
    target_update_interval: 250
    train_freq: 4
    exploration_fraction: 0.12
    exploration_final_eps: 0.05
