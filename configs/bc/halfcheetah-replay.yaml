# Cloning, the control of iql/halfcheetah-replay, learns from the replay of sac/halfcheetah (extra mujoco).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BC
  init_args:
    env: HalfCheetah-v5
    demonstrations: preset:sac/halfcheetah
    total_timesteps: 25_600_000  # 100,000 updates
    epoch_timesteps: 2_560_000
    batch_size: 256
    net_arch: [256, 256]
    normalize_observations: true
    eval_episodes: 5
    learning_rate: [3.0e-4, 0.0]
