# [never trained to the end] DDPG with hindsight on FetchPush-v4 (extra robotics). See ddpg/fetchpush-relay.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DDPG
  init_args:
    env: FetchPush-v4
    total_timesteps: 300_000
    epoch_timesteps: 25_000
    eval_episodes: 20
    memory: {hindsight: true}
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
    net_arch: [256, 256, 256]
    gamma: 0.98
    reward_range: [-1, 0]
    action_l2: 1.0
    learning_starts: 500
    train_freq: 100
    gradient_steps: 40
    tau: 0.05
    target_update_interval: 40
    action_noise:
      class_path: rl_lightning.GaussianNoise
      init_args: {sigma: 0.2}
    exploration_initial_eps: 0.3
    exploration_final_eps: 0.3
