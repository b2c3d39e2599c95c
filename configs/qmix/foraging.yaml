# QMIX has two agents, who see two cells far, lift food together. It needs the extra foraging.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QMIX
  init_args:
    env: Foraging-2s-8x8-2p-2f-coop-v3
    n_envs: 16
    total_timesteps: 1_500_000
    epoch_timesteps: 100_000
    eval_episodes: 50
    net_arch: [128, 128]
    gamma: 0.95
    train_freq: 2
    batch_size: 256
    buffer_size: 250_000
    exploration_fraction: 0.15
    normalize_observations: true
    normalize_rewards: true
    memory:
      n_steps: 3
