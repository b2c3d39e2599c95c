# Convolutional PPO opens the door of MiniGrid-DoorKey-5x5-v0 (extra minigrid).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: MiniGrid-DoorKey-5x5-v0
    wrappers:
      - class_path: rl_lightning.envs.SelectKey
        init_args:
          key: image
      - class_path: rl_lightning.envs.SuccessFromReward
    normalize_observations: true
    share_features_extractor: true
    net_arch: []
    n_envs: 16
    total_timesteps: 61_440
    epoch_timesteps: 20_480
    eval_episodes: 20
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    ent_coef: [0.01, 0.0]
    learning_rate: 1.0e-3
