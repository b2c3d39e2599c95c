# GAIL with SAC swings up Pendulum-v1 without its reward, from 20 episodes of sac/pendulum.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.SAC
  init_args:
    env: Pendulum-v1
    reward:
      class_path: rl_lightning.GAIL
      init_args:
        expert: preset:sac/pendulum
    total_timesteps: 20_000
    epoch_timesteps: 2000
    eval_episodes: 20
    net_arch: [64, 64]
    gamma: 0.98
    learning_rate: [1.0e-3, 0.0]
