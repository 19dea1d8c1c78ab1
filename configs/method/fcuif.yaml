# FCUIF, with one client for each view. It has its release's network, and a shorter schedule.
model:
  class_path: fedclust.comparison.FedDMVCClient
  prior_init_args: keep
  init_args: {hidden: [500, 500, 2000]}
data:
  init_args: {batch_size: 256}
trainer:
  stack_clients: 1
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 60}
    - {name: cluster, rounds: 1, local_epochs: 40}
  callbacks:
    - class_path: callbacks.feddmvc.FCUIF
  evaluate_every: 1
  checkpoint_every: 1
