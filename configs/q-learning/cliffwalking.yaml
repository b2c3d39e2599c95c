# Tabular Q-learning finds the shortest way along CliffWalking-v1.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.QLearning
  init_args:
    env: CliffWalking-v1
    total_timesteps: 30_000
    eval_max_steps: 200
    learning_rate: 0.5
    gamma: 0.99
    exploration_initial_eps: 0.1
