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
    n_envs: 8
    total_timesteps: 102_400
    epoch_timesteps: 25_600
    eval_episodes: 50
