# DQN with hindsight matches 50 random bits to a random goal.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: rl_lightning/BitFlip-v0
    env_kwargs: {n_bits: 50}
    n_envs: 16
    total_timesteps: 1_200_000
    epoch_timesteps: 200_000
    eval_episodes: 50
    memory: {hindsight: true}
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    net_arch: [256]
    learning_rate: 5.0e-4
    batch_size: 128
    gamma: 0.98
    double: true
    dueling: true
    reward_range: [-1, 0]
    learning_starts: 500
    train_freq: 1
    gradient_steps: 2
    target_update_interval: 500
    exploration_final_eps: 0.1
