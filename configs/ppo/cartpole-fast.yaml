# PPO balances CartPole-v1 in seconds, on Gymnasium's native vector environment.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: CartPole-v1
    vectorization_mode: vector_entry_point
    n_envs: 64
    total_timesteps: 81_920
    epoch_timesteps: 81_920
    n_steps: 32
    batch_size: 512
    n_epochs: 4
    gamma: 0.98
    gae_lambda: 0.8
    learning_rate: [3.0e-3, 0.0]
