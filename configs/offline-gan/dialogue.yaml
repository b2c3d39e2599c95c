# A single-level reward model learns what people say in MultiWOZ dialogues.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.OfflineGAN
  init_args:
    env: rl_lightning/Dialogue-v0
    demonstrations: env
    test_demonstrations: env:test
    eval_episodes: 100
    action_code: segmented
    epoch_timesteps: 32_000
