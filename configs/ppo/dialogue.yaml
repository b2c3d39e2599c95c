# PPO starts from a clone of MultiWOZ's people, which bc/dialogue makes first.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: rl_lightning/Dialogue-v0
    init_from: preset:bc/dialogue
    total_timesteps: 120_000
    epoch_timesteps: 20_000
    critic_warmup_timesteps: 2000
    n_envs: 20
    n_steps: 25
    n_epochs: 4
    batch_size: 100
    learning_rate: [3.0e-4, 5.0e-5]
    critic_learning_rate: 1.0e-3
    normalize_rewards: true
    eval_episodes: 500
