# PPO runs HalfCheetah-v5 (extra mujoco).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: HalfCheetah-v5
    n_envs: 8
    total_timesteps: 999_424
    epoch_timesteps: 200_000
    n_steps: 256
    batch_size: 128
    n_epochs: 10
    gamma: 0.98
    gae_lambda: 0.92
    log_std_init: -1.0
    learning_rate: [3.0e-4, 0.0]
    normalize_observations: true
    normalize_rewards: true
