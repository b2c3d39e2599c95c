# DQN balances CartPole-v1.
# After the tuned settings of RL Baselines3 Zoo.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: CartPole-v1
    total_timesteps: 61_440
    epoch_timesteps: 2560
    net_arch: [256, 256]
    double: true
    learning_rate: [2.3e-3, 2.0e-4]
    batch_size: 64
    buffer_size: 100_000
    learning_starts: 1000
    target_update_interval: 10
    train_freq: 256
    gradient_steps: 128
    exploration_fraction: 0.16
    exploration_final_eps: 0.04
