# BMPS on the tree of Callaway et al.'s experiment with people.
# Its best policies differ by less than the noise of 10,000 episodes, so candidates are scored exactly, and only the
# last policy is evaluated.
threads: 1
trainer:
  accelerator: cpu
  check_val_every_n_epoch: 1000
model:
  class_path: rl_lightning.BMPS
  init_args:
    env: rl_lightning/Mouselab-v0
    env_kwargs:
      preset: 312-const
      cost: 1.0
    objective: exact_return
    n_candidates: 700
    local_candidates: 660
    n_instances: 2000
    epoch_timesteps: 100_000
    eval_episodes: 50_000
