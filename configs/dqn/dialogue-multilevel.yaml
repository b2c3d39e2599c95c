# dqn/dialogue with a multi-level reward, which multi-level-gan/dialogue learns first.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.DQN
  init_args:
    env: rl_lightning/Dialogue-v0
    reward:
      class_path: rl_lightning.FrozenReward
      init_args:
        model: preset:multi-level-gan/dialogue
    total_timesteps: 500_000
    epoch_timesteps: 20_000
    learning_starts: 1000
    net_arch: [100]
    n_envs: 20
    train_freq: 10
    gradient_steps: 25
    batch_size: 64
    buffer_size: 60_000
    learning_rate: 3.0e-3
    gamma: 0.9
    target_update_interval: 600
    exploration_initial_eps: 0.1
    exploration_final_eps: 0.1
    eval_episodes: 200
