# fedcv run configuration, format 1
seed_everything: 0
trainer:
  rounds: 2
  local_epochs: 2
  local_steps: null
  participation: 1.0
  callbacks:
  - class_path: callbacks.calibrate.Calibrate
  - class_path: callbacks.scaffold.Scaffold
  - class_path: callbacks.fedopt.FedAdam
    init_args:
      lr: 0.003
      beta1: 0.9
      beta2: 0.99
      epsilon: 0.001
  partitioner: null
  pooled: false
  phases: null
  lr_schedule: cosine
  lr_scale: 1.0
  warmup_rounds: 0.0
  accumulate_grad_batches: 1
  gradient_clip_val: null
  keep_optimizer_state: true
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
  run_dir: reid
  overwrite: false
  checkpoint_every: 1
  keep_checkpoints: 1
  state_memory_mb: 1000.0
  logger: null
  enable_progress_bar: true
model:
  class_path: fedcv.video.ReIDClient
  init_args:
    embedding_dim: null
    nuisance_rank: 64
    correction: 0.02
    temperature: 0.1
    margin: 0.3
    width: 4
    depth: 2
    heads: 4
    mlp_ratio: 4.0
    dropout: 0.2
    norm: layer
    optimizer: adamw
    lr: 0.004
    weight_decay: 0.05
    momentum: 0.0
    label_smoothing: 0.0
    loss_weights:
      compactness: 100.0
data:
  class_path: fedcv.video.ReIDDataModule
  init_args:
    path: clips.csv
    protocol: torchreid
    instances: 4
    sampled_tokens: 1
    num_clients: null
    unseen_cameras: '3'
    test_subjects: 2-3
    val_subjects: null
    test_fraction: 0.2
    batch_size: 8
    encoder:
      class_path: fedcv.video.ImageEncoder
      init_args:
        name: facebook/dinov2-small
        layers:
        - 5
        pooling:
        - 5
        - 1
        frames: 16
        size:
        - 140
        - 56
        batch_size: 8
        device: null
    feature_frames: 2
    cache_dir: cache
    skip_unreadable: false
    calibration: test
    unlabelled_cameras: null
    skip_unlabelled: false
    only_cameras: null
