# A2C starts from a clone of MultiWOZ's people, which bc/dialogue makes first.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.A2C
  init_args:
    env: rl_lightning/Dialogue-v0
    init_from: preset:bc/dialogue
    total_timesteps: 30_000
    epoch_timesteps: 10_000
    critic_warmup_timesteps: 2000
    n_envs: 20
    n_steps: 10
    gae_lambda: 0.95
    optimizer: torch.optim.Adam
    learning_rate: 1.0e-3
    ent_coef: 0.01
    max_grad_norm: 10.0
    normalize_rewards: true
    normalize_advantage: true
    eval_episodes: 200
