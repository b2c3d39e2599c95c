# AIRL swings up Acrobot-v1 without its reward, from 20 episodes of ppo/acrobot.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: Acrobot-v1
    reward:
      class_path: rl_lightning.AIRL
      init_args:
        expert: preset:ppo/acrobot
        learning_rate: 2.0e-3
        batch_size: 256
        n_epochs: 2
    total_timesteps: 81_920
    epoch_timesteps: 20_480
    n_envs: 16
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    learning_rate: [2.0e-3, 0.0]
    normalize_observations: true
    normalize_rewards: true
