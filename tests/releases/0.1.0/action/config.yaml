# fedcv run configuration, format 1
seed_everything: 0
trainer:
  rounds: 2
  local_epochs: 2
  local_steps: null
  participation: 1.0
  callbacks:
  - class_path: callbacks.calibrate.Calibrate
  - class_path: callbacks.fedopt.FedAvgM
    init_args:
      lr: 2.0
      momentum: 0.3
  - class_path: callbacks.quantize.Quantize
    init_args:
      bits: 2
      group_size: 128
  - class_path: callbacks.vs_norm.VSNorm
    init_args:
      unseen: mean
      frozen: false
      extra_types: null
  - class_path: callbacks.cv_align.CVAlign
    init_args:
      momentum: 0.5
      temperature: 0.2
  - class_path: callbacks.sla.SLA
    init_args:
      budget: 0.5
      cap: null
      staleness: 1.0
      decision_interval: 5
      mandatory: 0
      weak_weight: 0.0
      agreement_threshold: 0.3
      sharpness: 20.0
      gate_threshold: 0.1
      sketch_width: 8
      blocks: null
  partitioner: null
  pooled: false
  phases: null
  lr_schedule: cosine
  lr_scale: 0.5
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
  run_dir: action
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
    depth: 2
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
    unseen_cameras: '3'
    test_subjects: s2
    val_subjects: null
    test_fraction: 0.2
    batch_size: 16
    encoder: null
    feature_frames: 2
    cache_dir: cache
    skip_unreadable: false
    calibration: test
    unlabelled_cameras: null
    skip_unlabelled: false
    only_cameras: null
