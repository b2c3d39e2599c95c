# A flat baseline of the teleporters, with the mover's view.
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: rl_lightning/Puzzle-v0
    env_kwargs:
      level: diamonds4
    vectorization_mode: vector_entry_point
    n_envs: 128
    total_timesteps: 2_048_000
    epoch_timesteps: 102_400
    eval_episodes: 100
    eval_deterministic: false
    network:
      class_path: rl_lightning.networks.CenteredView
      init_args:
        size: 13
    share_features_extractor: true
    net_arch: [96, 64]
    learning_rate: [2.0e-3, 1.0e-4]
    gamma: 0.97
    n_steps: 16
    batch_size: 256
    n_epochs: 3
    ent_coef: 0.01
