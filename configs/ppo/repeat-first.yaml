# PPO with a GRU remembers a card for 51 steps in popgym-RepeatFirstEasy-v0 (extra popgym).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: popgym-RepeatFirstEasy-v0
    n_envs: 64
    total_timesteps: 2_998_272
    epoch_timesteps: 200_000
    eval_episodes: 20
    network:
      class_path: rl_lightning.networks.GRU
      init_args: {hidden_size: 64}
    share_features_extractor: true
    net_arch: [64]
    n_steps: 64
    sequence_length: 16
    batch_size: 512
    n_epochs: 1
    gamma: 0.5
    learning_rate: [2.0e-3, 0.0]
    ent_coef: 0.01
    normalize_rewards: true
