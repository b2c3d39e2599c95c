# [does not solve its task] The level with coloured doors, as the control of counterfactual/lights1.
threads: 1
monitor: eval/success
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.Teleporter
  init_args:
    env: rl_lightning/Puzzle-v0
    env_kwargs:
      level: lights1
    vectorization_mode: vector_entry_point
    n_envs: 128
    total_timesteps: 4_096_000
    epoch_timesteps: 204_800
    eval_episodes: 100
    eval_deterministic: false
    learning_rate: [1.5e-3, 1.0e-4]
    gamma: 0.98
    network:
      class_path: rl_lightning.networks.CenteredView
      init_args:
        size: 13
