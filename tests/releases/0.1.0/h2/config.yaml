# fedcv run configuration, format 1
seed_everything: 0
trainer:
  rounds: 4
  local_epochs: 1
  local_steps: null
  participation: 1.0
  callbacks:
  - class_path: callbacks.mixed_views.MixedViews
    init_args:
      equalise: 0.0
  - class_path: callbacks.consensus.Consensus
    init_args:
      temperature: 0.7
      pretrain_on: all
  - class_path: callbacks.kmeans.FederatedKMeans
    init_args:
      phases:
      - leader
      every: 1
      steps: 5
      starts: 1
      init: groups
  - class_path: callbacks.social.SocialLearning
    init_args:
      rate: 0.2
  - class_path: callbacks.moe.MixtureOfExperts
    init_args:
      top_k: 6
      confident: 0.8
  partitioner: null
  pooled: false
  phases:
  - name: pretrain
    rounds: 1
    local_epochs: 250
    local_steps: null
    in_turn: true
  - name: contrast
    rounds: 2
    local_epochs: 25
    local_steps: null
    in_turn: false
  - name: leader
    rounds: 5
    local_epochs: 25
    local_steps: null
    in_turn: false
  - name: gate
    rounds: 2
    local_epochs: 25
    local_steps: null
    in_turn: false
  lr_schedule: constant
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
  run_dir: h2
  overwrite: false
  checkpoint_every: 1
  keep_checkpoints: 1
  state_memory_mb: 1000.0
  logger: null
  enable_progress_bar: true
model:
  class_path: fedclust.AutoencoderClient
  init_args:
    num_clusters: null
    hidden:
    - 4
    width: 3
    head_width: 4
    temperature: 0.6
    leader_temperature: 0.6
    lr: 0.0001
    gate_lr: 0.003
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
    batch_size: 256
    supervised: false
    held_out: 0.2
