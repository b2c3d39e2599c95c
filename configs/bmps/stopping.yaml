# BMPS decides when to stop tossing a coin.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Stopping-v0
    env_kwargs:
      cost: 0.01
    n_candidates: 30
    n_instances: 2000
    rescoring_instances: 5000
