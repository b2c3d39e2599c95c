# A teleporter on MiniGrid-DoorKey-8x8-v0, seen whole (extra minigrid).
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.Teleporter
  init_args:
    env: MiniGrid-DoorKey-8x8-v0
    wrappers:
      - class_path: rl_lightning.envs.MiniGridPlanes
        init_args:
          objects: [wall, goal, key, door]
    n_envs: 32
    total_timesteps: 409_600
    epoch_timesteps: 25_600
    eval_episodes: 20
    eval_deterministic: false
    learning_rate: [1.5e-3, 1.0e-4]
    graph_probability: [0.7, 0.0]
    network:
      class_path: rl_lightning.networks.CenteredView
      init_args:
        size: 11
