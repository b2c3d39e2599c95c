# [does not solve its task] Independent Q-learners on Secret-Room: the baseline of cmae/secret-room.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QLearning
  init_args:
    env: rl_lightning/SecretRoom-v0
    total_timesteps: 3_000_000
    epoch_timesteps: 100_000
