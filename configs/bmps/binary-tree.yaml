# BMPS on a binary tree of rewards of 1 and -1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Mouselab-v0
    env_kwargs:
      preset: binary-3
      cost: 0.125
    n_candidates: 30
    n_instances: 5000
    rescoring_instances: 20_000
