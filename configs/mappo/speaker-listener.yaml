# MAPPO teaches a speaker to name the landmark that a listener must go to. It needs the extra mpe.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.MAPPO
  init_args:
    env: mpe2.simple_speaker_listener_v4
    use_state: false
    n_envs: 32
    total_timesteps: 320_000
    epoch_timesteps: 32_000
    eval_episodes: 50
    n_steps: 50
    batch_size: 400
    n_epochs: 10
    gamma: 0.9
    gae_lambda: 0.9
    learning_rate: [1.5e-3, 0.0]
    ent_coef: [0.02, 0.0]
    normalize_observations: true
