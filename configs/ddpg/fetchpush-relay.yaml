# DDPG with relay hindsight pushes a block in FetchPush-v4, without an expert (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DDPG
  init_args:
    env: FetchPush-v4
    memory: {hindsight: true, relay: [0, 1, 2], relay_distance: 0.07, n_steps: 2}
    total_timesteps: 150_000
    epoch_timesteps: 10_000
    eval_episodes: 20
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
    net_arch: [128, 128, 128]
    layer_norm: true
    gamma: 0.98
    reward_range: [-1, 0]
    action_l2: 0.5
    learning_starts: 500
    train_freq: 50
    gradient_steps: 60
    tau: 0.05
    target_update_interval: 20
    action_noise:
      class_path: rl_lightning.GaussianNoise
      init_args: {sigma: 0.2}
    exploration_initial_eps: 0.2
    exploration_final_eps: 0.2
