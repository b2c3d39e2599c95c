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
    batch_size: 128
    total_timesteps: 192_000
    epoch_timesteps: 32_000
    eval_episodes: 998
    learning_rate: [5.0e-3, 0.0]
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        weight_decay: 0.35
