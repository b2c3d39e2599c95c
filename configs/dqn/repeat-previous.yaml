# DQN with a GRU recalls the card of four steps ago in popgym-RepeatPreviousEasy-v0 (extra popgym).
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: popgym-RepeatPreviousEasy-v0
    n_envs: 8
    total_timesteps: 300_000
    epoch_timesteps: 20_000
    eval_episodes: 20
    network:
      class_path: rl_lightning.networks.GRU
      init_args: {hidden_size: 64}
    net_arch: [64]
    sequence_length: 16
    burn_in: 4
    buffer_size: 50_000
    learning_starts: 2000
    train_freq: 2
    batch_size: 256
    gamma: 0.5
    learning_rate: [2.0e-3, 0.0]
    target_update_interval: 1000
    normalize_rewards: true
