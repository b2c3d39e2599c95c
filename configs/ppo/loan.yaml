# PPO starts from a clone of the loan expert, which bc/loan makes first.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: rl_lightning/Loan-v0
    init_from: preset:bc/loan
    n_envs: 8
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    total_timesteps: 204_800
    epoch_timesteps: 51_200
    eval_episodes: 200
    learning_rate: [1.0e-4, 0.0]
    gamma: 1.0
    critic_warmup_timesteps: 8000
    critic_learning_rate: 1.0e-3
