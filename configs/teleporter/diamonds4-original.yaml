# [never trained to the end] teleporter/diamonds4 with the original's convolutional networks.
monitor: eval/success
model:
  class_path: rl_lightning.Teleporter
  init_args:
    env: rl_lightning/Puzzle-v0
    env_kwargs:
      level: diamonds4
    vectorization_mode: vector_entry_point
    n_envs: 128
    total_timesteps: 5_120_000
    epoch_timesteps: 51_200
    eval_episodes: 100
    eval_deterministic: false
    network:
      class_path: rl_lightning.networks.CNN
      init_args:
        channels: [128, 64]
        kernel_sizes: [5, 3]
        strides: [1, 1]
        features_dim: 128
        activation: leaky_relu
    tier_network:
      class_path: rl_lightning.networks.CNN
      init_args:
        channels: [128, 64]
        kernel_sizes: [5, 3]
        strides: [1, 1]
        features_dim: 128
        activation: leaky_relu
    net_arch: [128]
    tier_net_arch: [128]
    activation: leaky_relu
