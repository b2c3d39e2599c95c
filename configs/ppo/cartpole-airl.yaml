# AIRL balances CartPole-v1 without its reward, from 20 episodes of ppo/cartpole-fast.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.PPO
  init_args:
    env: CartPole-v1
    reward:
      class_path: rl_lightning.AIRL
      init_args:
        expert: preset:ppo/cartpole-fast
        learning_rate: 2.0e-3
        batch_size: 256
        n_epochs: 2
    total_timesteps: 122_880
    epoch_timesteps: 20_480
    n_envs: 16
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    learning_rate: [2.0e-3, 0.0]
    normalize_observations: true
    normalize_rewards: true
