# TD3+BC learns from the replay of sac/halfcheetah (extra mujoco).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.TD3BC
  init_args:
    env: HalfCheetah-v5
    demonstrations: preset:sac/halfcheetah
    alpha: 25  # the log is mixed, so cloning gets a tenth of its usual weight
    total_updates: 100_000
    eval_episodes: 5
    learning_rate: [3.0e-4, 0.0]
