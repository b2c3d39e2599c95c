# QMIX has two agents, who see two cells far, lift food together. It needs the extra foraging.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QMIX
  init_args:
    env: Foraging-2s-8x8-2p-2f-coop-v3
    n_envs: 16
    total_timesteps: 1_300_000
    epoch_timesteps: 100_000
    eval_episodes: 50
    network:
      class_path: rl_lightning.networks.GRU
      init_args:
        encoder:
          class_path: rl_lightning.networks.MLP
          init_args:
            net_arch: [128]
    net_arch: []
    sequence_length: 8
    burn_in: 4
    gamma: 0.95
    learning_rate: [1.2e-3, 2.0e-4]
    train_freq: 4
    batch_size: 256
    buffer_size: 250_000
    exploration_fraction: 0.15
    normalize_observations: true
    normalize_rewards: true
