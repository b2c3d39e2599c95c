# A Rainbow-like agent plays MinAtar/Breakout-v1 (extra minatar).
# It has quantiles, noisy layers, double and dueling Q-learning, 3-step returns and priorities.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QRDQN
  init_args:
    env: MinAtar/Breakout-v1
    n_envs: 16
    total_timesteps: 1_000_000
    epoch_timesteps: 100_000
    eval_max_steps: 10_000
    buffer_size: 100_000
    learning_starts: 5000
    train_freq: 1
    batch_size: 64
    learning_rate: [1.0e-3, 1.0e-4]
    target_update_interval: 1000
    n_quantiles: 32
    noisy: true
    exploration_initial_eps: 0
    exploration_final_eps: 0
    double: true
    dueling: true
    memory: {n_steps: 3, prioritized: true, alpha: 0.5}
    network:
      class_path: rl_lightning.networks.CNN
      init_args: {channels: [16], kernel_sizes: [3], features_dim: 0, channels_last: true}
    net_arch: [128]
