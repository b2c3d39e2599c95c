# PQN plays ALE/Pong-v5 from pixels, without sticky actions (extra atari).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PQN
  init_args:
    env: ALE/Pong-v5
    vectorization_mode: vector_entry_point
    env_kwargs: {repeat_action_probability: 0.0, num_threads: 1}
    n_envs: 16
    total_timesteps: 2_499_584
    epoch_timesteps: 125_000
    eval_episodes: 4
    eval_max_steps: 27_000
    network:
      class_path: rl_lightning.networks.CNN
      init_args: {channels: [16, 32, 32], features_dim: 256, layer_norm: true}
    net_arch: []
    n_steps: 64
    batch_size: 128
    n_epochs: 2
    learning_rate: [5.0e-4, 0.0]
    exploration_fraction: 0.15
    exploration_final_eps: 0.01
