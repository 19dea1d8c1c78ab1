# HFMVC, with one client for each view of each group of samples. It is smaller and shorter than its release.
model:
  class_path: fedclust.comparison.HFMVCClient
  prior_init_args: keep
  init_args: {hidden: [128], width: 64, head_width: 32}
data:
  init_args: {batch_size: 2500}
trainer:
  stack_clients: 1
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 20}
    - {name: contrast, rounds: 12, local_epochs: 10}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.hfmvc.HFMVC
  evaluate_every: 1
  checkpoint_every: 1
