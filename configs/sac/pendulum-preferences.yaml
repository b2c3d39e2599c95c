# SAC swings up Pendulum-v1 without its reward, from 200 answers of a scripted teacher.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.SAC
  init_args:
    env: Pendulum-v1
    reward:
      class_path: rl_lightning.Preferences
      init_args:
        teacher:
          class_path: rl_lightning.rewards.ScriptedTeacher
        n_queries: 200
    total_timesteps: 30_000
    epoch_timesteps: 3000
    eval_episodes: 20
    net_arch: [64, 64]
    gamma: 0.98
    learning_rate: 1.0e-3
