# [wins about two in three] A flat baseline of the teleporters, with the mover's view.
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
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
    net_arch: [96, 64]
    learning_rate: 1.0e-3
    gamma: 0.95
    buffer_size: 50_000
    learning_starts: 1000
    batch_size: 128
    train_freq: 1
    target_update_interval: 6400
    max_grad_norm: null
    exploration_fraction: 0.2
    exploration_final_eps: 0.1
