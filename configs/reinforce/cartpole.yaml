# REINFORCE with a baseline balances CartPole-v1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.REINFORCE
  init_args:
    env: CartPole-v1
    n_envs: 8
    total_timesteps: 307_200
    epoch_timesteps: 30_720
    eval_episodes: 20
    n_steps: 256
    learning_rate: [5.0e-3, 0.0]
    normalize_rewards: true
