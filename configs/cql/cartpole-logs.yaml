# CQL balances CartPole-v1 from a log of ppo/cartpole-fast in which half of the actions are random.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.CQL
  init_args:
    env: CartPole-v1
    expert: preset:ppo/cartpole-fast
    expert_episodes: 200
    expert_epsilon: 0.5
    total_updates: 30_000
    net_arch: [64, 64]
    learning_rate: [1.0e-3, 0.0]
