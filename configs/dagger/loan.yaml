# DAgger learns a loan workflow, a state machine with action masks.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DAgger
  init_args:
    env: rl_lightning/Loan-v0
    expert: rl_lightning.imitation.LoanExpert
    total_timesteps: 10_000
    epoch_timesteps: 5000
    eval_episodes: 200
    learning_starts: 500
    learning_rate: [3.0e-3, 0.0]
    net_arch: [64, 64]
    normalize_observations: true
