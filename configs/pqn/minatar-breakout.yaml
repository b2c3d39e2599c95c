# PQN plays MinAtar/Breakout-v1 (extra minatar).
# After the settings of Gallici et al. (2025).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PQN
  init_args:
    env: MinAtar/Breakout-v1
    n_envs: 128
    total_timesteps: 4_997_120
    epoch_timesteps: 500_000
    eval_max_steps: 10_000
    learning_rate: [5.0e-4, 0.0]
    network:
      class_path: rl_lightning.networks.CNN
      init_args: {channels: [16], kernel_sizes: [3], features_dim: 0, channels_last: true, layer_norm: true}
    net_arch: [128]
