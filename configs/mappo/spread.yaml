# MAPPO spreads three agents over three landmarks. It needs the extra mpe.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.MAPPO
  init_args:
    env: mpe2.simple_spread_v4
    use_state: false
    n_envs: 32
    total_timesteps: 1_024_000
    epoch_timesteps: 128_000
    eval_episodes: 50
    n_steps: 50
    batch_size: 400
    n_epochs: 10
    net_arch: [128, 128]
    activation: relu
    gamma: 0.9
    gae_lambda: 0.7
    learning_rate: [1.0e-3, 0.0]
    ent_coef: [0.01, 0.0]
    normalize_observations: true
