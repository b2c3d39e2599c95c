# PPO goes on from a clone of the loan expert, which bc/loan makes first.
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
    total_timesteps: 20_480
    epoch_timesteps: 10_240
    eval_episodes: 200
    learning_rate: [3.0e-5, 0.0]
    critic_learning_rate: 1.0e-3
