# BMPS decides which of three arms to sample.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Bandit-v0
    env_kwargs:
      n_arms: 3
      cost: 0.001
    n_candidates: 30
    n_instances: 2000
    rescoring_instances: 5000
