# CMAE solves Pass, where two agents are rewarded only for success.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.CMAE
  init_args:
    env: rl_lightning/Pass-v0
    total_timesteps: 3_000_000
    epoch_timesteps: 100_000
