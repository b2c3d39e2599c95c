# Learns the priority of a best-first search on a grid of costs.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.LearnedSearch
  init_args:
    env: rl_lightning/Search-v0
    env_kwargs:
      cost: 0.5
    total_timesteps: 10_240
    epoch_timesteps: 2560
    eval_episodes: 50
