# fedcv run configuration, format 1
seed_everything: 0
trainer:
  rounds: 2
  local_epochs: null
  local_steps: null
  participation: 1.0
  callbacks:
  - class_path: callbacks.mixed_views.MixedViews
    init_args:
      equalise: 0.5
  - class_path: callbacks.spectral.SpectralContrast
    init_args:
      repulsion: 0.5
      alone: 0.25
  - class_path: callbacks.kmeans.FederatedKMeans
    init_args:
      phases:
      - leader
      every: 20
      steps: 5
      starts: 16
      init: groups
  - class_path: callbacks.fedopt.FedAdam
    init_args:
      lr: 0.0015
      beta1: 0.9
      beta2: 0.99
      epsilon: 1.0e-08
  partitioner: null
  pooled: false
  phases:
  - name: contrast
    rounds: 60
    local_epochs: 1
    local_steps: 1
    in_turn: false
  - name: leader
    rounds: 60
    local_epochs: 1
    local_steps: 1
    in_turn: false
  lr_schedule: constant
  lr_scale: 1.0
  warmup_rounds: 0.0
  accumulate_grad_batches: 1
  gradient_clip_val: null
  keep_optimizer_state: false
  wire: bf16
  evaluate_every: 10
  monitor: null
  patience: 5
  monitor_mode: max
  accelerator: auto
  devices: 1
  num_nodes: 1
  stack_clients: 1
  precision: 32-true
  run_dir: h2_fast
  overwrite: false
  checkpoint_every: 10
  keep_checkpoints: 1
  state_memory_mb: 1000.0
  logger: null
  enable_progress_bar: true
model:
  class_path: fedclust.SpectralClient
  init_args:
    num_clusters: null
    hidden:
    - 4
    width: null
    dropout: 0.4
    temperature: 0.2
    confidence: 0.9
    lr: 1.0
    loss_weights: null
data:
  class_path: fedclust.MultiViewDataModule
  init_args:
    path: views.npz
    num_clients: 4
    multi_view_fraction: null
    client_views: null
    dirichlet_alpha: null
    classes_per_client: null
    size_ratio: 1.0
    sites: null
    views: null
    labels: null
    mask: null
    id_column: null
    samples_in: null
    batch_size: 4096
    supervised: false
    held_out: 0.2
