# A multi-level reward model learns the domains, intents and slots of MultiWOZ dialogues.
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.MultiLevelGAN
  init_args:
    env: rl_lightning/Dialogue-v0
    demonstrations: env
    test_demonstrations: env:test
    eval_episodes: 100
    epoch_timesteps: 32_000
