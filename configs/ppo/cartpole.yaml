# PPO balances CartPole-v1.
# After the tuned settings of RL Baselines3 Zoo.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: CartPole-v1
    n_envs: 8
    total_timesteps: 99_840
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    gamma: 0.98
    gae_lambda: 0.8
    learning_rate: [1.0e-3, 0.0]
    clip_range: [0.2, 0.0]
