# SAC climbs MountainCarContinuous-v0 with smooth exploration (gSDE).
# After the tuned settings of RL Baselines3 Zoo.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.SAC
  init_args:
    env: MountainCarContinuous-v0
    total_timesteps: 50_000
    epoch_timesteps: 5000
    eval_episodes: 5
    use_sde: true
    log_std_init: -3.67
    net_arch: [64, 64]
    buffer_size: 50_000
    batch_size: 512
    learning_starts: 0
    train_freq: 32
    gradient_steps: 32
    ent_coef: 0.1
    gamma: 0.9999
    tau: 0.01
