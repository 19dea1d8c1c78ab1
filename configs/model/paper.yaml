# FedCVU's Transformer (37.8M parameters) and training settings. Put it after a data config.
model:
  init_args:
    width: 512
    depth: 12
    heads: 8
    mlp_ratio: 4
    optimizer: adamw
    lr: 1.0e-4
    weight_decay: 0.05
data:
  init_args:
    num_clients: 20
trainer:
  local_epochs: 5
  lr_schedule: cosine
