# With a bonus for states that are new in the episode, PPO fetches the ball of MiniGrid-KeyCorridorS3R3-v0 (extra minigrid).
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: MiniGrid-KeyCorridorS3R3-v0
    wrappers:
      - class_path: rl_lightning.envs.SelectKey
        init_args:
          key: image
      - class_path: rl_lightning.envs.SuccessFromReward
    curiosity:
      class_path: rl_lightning.EpisodicCounts
      init_args:
        weight: 0.01
        first_visit: true
    normalize_observations: true
    share_features_extractor: true
    net_arch: [64]
    n_envs: 32
    total_timesteps: 1_998_848
    epoch_timesteps: 102_400
    eval_episodes: 30
    eval_deterministic: false
    n_steps: 64
    batch_size: 256
    n_epochs: 3
    ent_coef: 0.005
    learning_rate: [1.0e-3, 1.0e-4]
