# DSIMVC, which is central. It is smaller and shorter than its release.
model:
  class_path: fedclust.comparison.DSIMVC
  prior_init_args: keep
  init_args: {hidden: [256], width: 256, lr: 1.0e-3}
data:
  init_args: {batch_size: 256}
trainer:
  pooled: true
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 30}
    - {name: helper, rounds: 1, local_epochs: 10}
    - {name: weigh, rounds: 1, local_steps: 40}
  callbacks: []
  evaluate_every: 1
  checkpoint_every: 1
