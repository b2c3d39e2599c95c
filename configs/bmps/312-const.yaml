# BMPS on the tree of Callaway et al.'s experiment with people.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Mouselab-v0
    env_kwargs:
      preset: 312-const
      cost: 1.0
    n_candidates: 930
    local_candidates: 900
    n_instances: 10_000
    rescored_candidates: 20
    epoch_timesteps: 1_000_000
    rescoring_instances: 100_000
    eval_episodes: 50_000
