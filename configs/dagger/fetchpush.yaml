# DAgger learns FetchPush-v4 from 50,000 labels of a scripted expert (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
  check_val_every_n_epoch: 5
model:
  class_path: rl_lightning.DAgger
  init_args:
    env: FetchPush-v4
    expert: rl_lightning.imitation.FetchPushExpert
    total_timesteps: 50_000
    epoch_timesteps: 10_000
    eval_episodes: 20
    learning_rate: [2.0e-3, 0.0]
    beta_fraction: 0.2
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
