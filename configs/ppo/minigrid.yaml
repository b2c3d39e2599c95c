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
    normalize_rewards: true
    share_features_extractor: true
    net_arch: []
    n_envs: 16
    total_timesteps: 81_920
    epoch_timesteps: 10_240
    eval_episodes: 20
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    ent_coef: 0.01
    learning_rate: 5.0e-4
