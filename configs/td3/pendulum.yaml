# TD3 swings up Pendulum-v1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.TD3
  init_args:
    env: Pendulum-v1
    total_timesteps: 20_000
    epoch_timesteps: 2000
    eval_episodes: 20
    net_arch: [64, 64]
    gamma: 0.98
    tau: 0.01
    learning_starts: 1000
