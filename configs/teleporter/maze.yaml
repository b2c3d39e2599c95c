# [wins about half] A mover and a teleporter that both plan run errands in a maze.
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.Teleporter
  init_args:
    env: rl_lightning/Puzzle-v0
    env_kwargs:
      level: maze
    vectorization_mode: vector_entry_point
    n_envs: 128
    total_timesteps: 819_200
    epoch_timesteps: 51_200
    eval_episodes: 100
    eval_deterministic: false
    network:
      class_path: rl_lightning.networks.ValueIteration
      init_args:
        iterations: 30
    tier_iterations: 30
    tier_delay: 1
    gamma: 0.98
    abandon_probability: 0.02
    learning_rate: [1.5e-3, 1.0e-4]
    graph_probability: [0.7, 0.0]
