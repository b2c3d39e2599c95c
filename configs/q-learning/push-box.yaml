# [does not solve its task] Independent Q-learners on Push-Box: the baseline of cmae/push-box.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QLearning
  init_args:
    env: rl_lightning/PushBox-v0
    total_timesteps: 3_000_000
    epoch_timesteps: 100_000
