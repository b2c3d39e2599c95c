# SAC with hindsight reaches goals in FetchReach-v4 (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.SAC
  init_args:
    env: FetchReach-v4
    total_timesteps: 8000
    epoch_timesteps: 4000
    eval_episodes: 20
    memory: {hindsight: true}
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
    net_arch: [64, 64]
    learning_rate: 1.0e-3
    gamma: 0.95
    ent_coef: auto_0.1
    learning_starts: 500
    train_freq: 2
