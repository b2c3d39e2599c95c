# TQC hops in Hopper-v5 (extra mujoco).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.TQC
  init_args:
    env: Hopper-v5
    total_timesteps: 300_000
    epoch_timesteps: 20_000
    eval_episodes: 5
    learning_starts: 5000
    learning_rate: [1.0e-3, 1.0e-4]
    net_arch: [128, 128]
    layer_norm: true
    top_quantiles_to_drop_per_net: 5
    memory: {n_steps: 3}
