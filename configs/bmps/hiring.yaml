# BMPS decides whom to interview and try before hiring.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Decision-v0
    env_kwargs:
      problem: hiring
