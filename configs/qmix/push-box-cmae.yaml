# QMIX with CMAE's exploration solves Push-Box, where two agents are rewarded only for success.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QMIX
  init_args:
    env: rl_lightning/PushBox-v0
    n_envs: 16
    total_timesteps: 400_000
    epoch_timesteps: 20_000
    gamma: 0.9
    train_freq: 4
    buffer_size: 200_000
    memory:
      n_steps: 3
      prioritized: true
    exploration:
      class_path: rl_lightning.CooperativeExploration
