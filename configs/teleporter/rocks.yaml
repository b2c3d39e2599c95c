# [wins about half] A teleporter digs its way through falling rocks.
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.Teleporter
  init_args:
    env: rl_lightning/Puzzle-v0
    env_kwargs:
      level: rocks
    vectorization_mode: vector_entry_point
    n_envs: 128
    total_timesteps: 1_024_000
    epoch_timesteps: 51_200
    eval_episodes: 100
    eval_deterministic: false
    network:
      class_path: rl_lightning.networks.CenteredView
      init_args:
        size: 13
    learning_rate: [1.5e-3, 1.0e-4]
    graph_probability: [0.7, 0.0]
