# CrossQ runs HalfCheetah-v5 (extra mujoco), with critics that a CPU can afford.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.CrossQ
  init_args:
    env: HalfCheetah-v5
    total_timesteps: 100_000
    epoch_timesteps: 10_000
    eval_episodes: 5
    learning_starts: 10_000
    net_arch: [256, 256]
