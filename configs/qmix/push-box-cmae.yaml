# QMIX with CMAE's exploration solves Push-Box, where two agents are rewarded only for success.
# The board is larger than the paper's 15×15, on which QMIX alone is often lucky.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QMIX
  init_args:
    env: rl_lightning/PushBox-v0
    env_kwargs:
      size: 61
    n_envs: 16
    total_timesteps: 1_200_000
    epoch_timesteps: 100_000
    gamma: 0.97
    train_freq: 4
    buffer_size: 200_000
    memory:
      n_steps: 8
      prioritized: true
    exploration:
      class_path: rl_lightning.CooperativeExploration
      init_args:
        repeat_probability: 0.8
