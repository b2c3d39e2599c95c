# A network learns which node to click from the exact solver.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DAgger
  init_args:
    env: rl_lightning/Mouselab-v0
    env_kwargs:
      preset: 312-const
      cost: 1.0
    expert:
      class_path: rl_lightning.metareasoning.OptimalExpert
      init_args:
        preset: 312-const
        cost: 1.0
    n_envs: 32
    total_timesteps: 400_000
    epoch_timesteps: 400_000
    eval_episodes: 1000
    buffer_size: 400_000
    net_arch: [256, 256]
    learning_rate: [2.0e-3, 0.0]
    batch_size: 256
