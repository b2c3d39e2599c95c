# BMPS on a tree of 16 hidden rewards.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Mouselab-v0
    env_kwargs:
      preset: constant_high
      cost: 1.0
    n_instances: 10_000
    rescoring_instances: 100_000
    eval_episodes: 50_000
