# [never trained to the end] DQN on ALE/Pong-v5 from pixels (extra atari). See pqn/pong.
# After the tuned settings of RL Baselines3 Zoo.
model:
  class_path: rl_lightning.DQN
  init_args:
    env: ALE/Pong-v5
    env_kwargs:
      frameskip: 1
    wrappers:
      - class_path: gymnasium.wrappers.AtariPreprocessing
      - class_path: gymnasium.wrappers.FrameStackObservation
        init_args:
          stack_size: 4
    total_timesteps: 10_000_000
    epoch_timesteps: 250_000
    eval_episodes: 5
    eval_max_steps: 27_000
    net_arch: []
    buffer_size: 100_000
    learning_starts: 10_000
    target_update_interval: 1000
    exploration_final_eps: 0.01
