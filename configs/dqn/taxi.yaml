# DQN drives Taxi-v4, within the environment's action mask.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: Taxi-v4
    n_envs: 8
    total_timesteps: 200_000
    epoch_timesteps: 40_000
    eval_episodes: 50
    net_arch: [64]
    double: true
    dueling: true
    gamma: 0.95
    learning_rate: [3.0e-3, 5.0e-4]
    batch_size: 128
    buffer_size: 100_000
    learning_starts: 2000
    target_update_interval: 1000
    train_freq: 1
    exploration_fraction: 0.4
    exploration_final_eps: 0.1
