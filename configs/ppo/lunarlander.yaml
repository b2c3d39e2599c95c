# PPO lands LunarLander-v3 (extra box2d).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: LunarLander-v3
    n_envs: 16
    total_timesteps: 999_424
    epoch_timesteps: 100_000
    eval_episodes: 20
    n_steps: 512
    batch_size: 256
    n_epochs: 8
    gamma: 0.999
    gae_lambda: 0.98
    ent_coef: 0.01
    learning_rate: [1.0e-3, 1.0e-4]
    normalize_observations: true
    normalize_rewards: true
