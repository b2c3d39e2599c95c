# DAgger learns FetchPickAndPlace-v4 from a scripted expert (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
  check_val_every_n_epoch: 2
model:
  class_path: rl_lightning.DAgger
  init_args:
    env: FetchPickAndPlace-v4
    expert: rl_lightning.imitation.FetchPickAndPlaceExpert
    total_timesteps: 10_000
    epoch_timesteps: 5000
    eval_episodes: 20
    learning_rate: [1.0e-3, 1.0e-4]
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
