# Cloning learns the loan workflow from 500 episodes of its expert.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
  max_epochs: 100
  check_val_every_n_epoch: 50
model:
  class_path: rl_lightning.BC
  init_args:
    env: rl_lightning/Loan-v0
    expert: rl_lightning.imitation.LoanExpert
    expert_episodes: 500
    eval_episodes: 200
    learning_rate: [3.0e-3, 0.0]
    net_arch: [64, 64]
    normalize_observations: true
