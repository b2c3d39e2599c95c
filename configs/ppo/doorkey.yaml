# The flat baseline of teleporter/doorkey, with the mover's view (extra minigrid).
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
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
    network:
      class_path: rl_lightning.networks.CenteredView
      init_args:
        size: 11
    share_features_extractor: true
    net_arch: [96, 64]
    learning_rate: [2.0e-3, 1.0e-4]
    gamma: 0.97
    n_steps: 32
    batch_size: 256
    n_epochs: 4
    ent_coef: 0.01
