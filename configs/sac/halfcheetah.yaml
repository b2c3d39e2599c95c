# SAC runs HalfCheetah-v5 (extra mujoco).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.SAC
  init_args:
    env: HalfCheetah-v5
    total_timesteps: 100_000
    epoch_timesteps: 10_000
    eval_episodes: 5
    learning_starts: 5000
    learning_rate: 1.0e-3
