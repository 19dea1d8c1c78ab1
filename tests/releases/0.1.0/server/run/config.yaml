# fedcv run configuration, format 1
seed_everything: 0
trainer:
  rounds: 1
  local_epochs: 2
  local_steps: null
  participation: 1.0
  callbacks:
  - class_path: callbacks.scaffold.Scaffold
  partitioner: null
  pooled: false
  phases: null
  lr_schedule: cosine
  lr_scale: 1.0
  warmup_rounds: 0.0
  accumulate_grad_batches: 1
  gradient_clip_val: null
  keep_optimizer_state: false
  wire: bf16
  evaluate_every: 1
  monitor: null
  patience: 5
  monitor_mode: max
  accelerator: auto
  devices: 1
  num_nodes: 1
  stack_clients: 1
  precision: 32-true
  run_dir: run
  overwrite: false
  checkpoint_every: 1
  keep_checkpoints: 1
  state_memory_mb: 1000.0
  logger: null
  enable_progress_bar: true
model:
  class_path: fedcv.video.ActionClient
  init_args:
    crop: 0.7
    mirror: false
    temperature: 0.2
    confidence: 0.7
    width: 4
    depth: 1
    heads: 4
    mlp_ratio: 4.0
    dropout: 0.2
    norm: layer
    optimizer: adamw
    lr: 0.002
    weight_decay: 0.05
    momentum: 0.0
    label_smoothing: 0.0
    loss_weights: null
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    path: clips.csv
    num_clients: null
    unseen_cameras: 3
    test_subjects: s2
    val_subjects: null
    test_fraction: 0.2
    batch_size: 16
    encoder: null
    feature_frames: 2
    cache_dir: cache
    skip_unreadable: false
    calibration: null
    unlabelled_cameras: null
    skip_unlabelled: false
    only_cameras: null
