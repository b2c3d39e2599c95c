# [does not solve its task] Independent Q-learners on Pass: the baseline of cmae/pass.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QLearning
  init_args:
    env: rl_lightning/Pass-v0
    total_timesteps: 3_000_000
    epoch_timesteps: 100_000
