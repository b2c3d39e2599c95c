# Cloning learns dialogue from what people did in MultiWOZ.
monitor: eval/success
threads: 1
trainer:
  accelerator: cpu
model:
  class_path: rl_lightning.BC
  init_args:
    env: rl_lightning/Dialogue-v0
    demonstrations: env
    net_arch: [100]
    batch_size: 64
    total_timesteps: 128_000
    epoch_timesteps: 12_800
    eval_episodes: 998
