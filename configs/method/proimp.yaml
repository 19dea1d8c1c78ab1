# ProImp, which is central, and takes two views. It is smaller and shorter than its release.
model:
  class_path: fedclust.comparison.ProImp
  prior_init_args: keep
  init_args: {hidden: [256], width: 256}
data:
  init_args: {batch_size: 256}
trainer:
  pooled: true
  phases:
    - {name: samples, rounds: 1, local_epochs: 3}
    - {name: prototypes, rounds: 1, local_epochs: 5}
  callbacks: []
  evaluate_every: 1
  checkpoint_every: 1
