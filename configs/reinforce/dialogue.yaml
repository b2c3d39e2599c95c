# REINFORCE starts from a clone of MultiWOZ's people, which bc/dialogue makes first.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.REINFORCE
  init_args:
    env: rl_lightning/Dialogue-v0
    init_from: preset:bc/dialogue
    total_timesteps: 30_000
    epoch_timesteps: 10_000
    n_envs: 20
    n_steps: 25
    gamma: 0.98
    learning_rate: 1.0e-3
    ent_coef: [0.01, 0.001]
    normalize_rewards: true
    eval_episodes: 200
