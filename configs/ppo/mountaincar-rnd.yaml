# With random network distillation, PPO finds the hilltop of MountainCarContinuous-v0.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: MountainCarContinuous-v0
    curiosity:
      class_path: rl_lightning.RND
      init_args:
        weight: [40.0, 0.0]
    n_envs: 8
    total_timesteps: 299_008
    epoch_timesteps: 32_768
    n_steps: 256
    batch_size: 256
