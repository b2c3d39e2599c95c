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
    total_timesteps: 102_400
    epoch_timesteps: 51_200
    n_steps: 32
    batch_size: 512
    n_epochs: 4
    gamma: 0.99
    gae_lambda: 0.95
    learning_rate: [5.0e-3, 0.0]
    net_arch: [32, 32]
    normalize_observations: true
    normalize_rewards: true
