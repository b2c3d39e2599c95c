# Cloning learns FetchPush-v4 from 50,000 steps of a scripted expert (extra robotics).
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
  max_epochs: 126
  check_val_every_n_epoch: 126
model:
  class_path: rl_lightning.BC
  init_args:
    env: FetchPush-v4
    expert: rl_lightning.imitation.FetchPushExpert
    expert_episodes: 1000
    eval_episodes: 20
    learning_rate: [2.0e-3, 0.0]
    network:
      class_path: rl_lightning.networks.PerKey
      init_args: {keys: [observation, desired_goal]}
    normalize_observations: true
    clip_obs: 5
    min_obs_std: 0.01
