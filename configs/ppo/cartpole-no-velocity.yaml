# PPO with a window of observations balances CartPole-v1 from positions alone.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: CartPole-v1
    wrappers:
      - class_path: rl_lightning.envs.SelectEntries
        init_args:
          indices: [0, 2]
    network:
      class_path: rl_lightning.networks.Recurrent
      init_args:
        history: 4
        hidden_size: 32
    net_arch: [64]
    normalize_observations: true
    normalize_rewards: true
    n_envs: 16
    total_timesteps: 153_600
    n_steps: 32
    batch_size: 256
    n_epochs: 8
    gamma: 0.98
    gae_lambda: 0.9
    learning_rate: [3.0e-3, 0.0]
