# A2C balances CartPole-v1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.A2C
  init_args:
    env: CartPole-v1
    n_envs: 16
    total_timesteps: 256_000
    epoch_timesteps: 25_600
    eval_episodes: 20
    n_steps: 8
    learning_rate: [1.5e-3, 0.0]
    normalize_rewards: true
