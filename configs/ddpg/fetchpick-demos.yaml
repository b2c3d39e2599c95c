# DDPG with relay hindsight and 25 demonstrations lifts a block in FetchPickAndPlace-v4 (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DDPG
  init_args:
    env: FetchPickAndPlace-v4
    memory: {hindsight: true, relay: [0, 1, 2], n_steps: 2}
    expert: rl_lightning.imitation.FetchPickAndPlaceExpert
    expert_episodes: 25
    demonstration_share: 0.25
    cloning_weight: 300
    warmup_policy: agent
    total_timesteps: 150_000
    epoch_timesteps: 10_000
    eval_episodes: 20
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
    net_arch: [192, 192, 192]
    layer_norm: true
    learning_rate: [1.0e-3, 2.0e-5]
    gamma: 0.98
    reward_range: [-1, 0]
    action_l2: 1.0
    learning_starts: 500
    train_freq: 50
    gradient_steps: 40
    tau: 0.05
    target_update_interval: 10
    action_noise:
      class_path: rl_lightning.GaussianNoise
      init_args: {sigma: 0.1}
    exploration_initial_eps: 0.1
    exploration_final_eps: 0.1
