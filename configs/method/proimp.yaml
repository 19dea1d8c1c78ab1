# ProImp, which is central, and takes two views. It is smaller and shorter than its release.
model:
  class_path: fedclust.comparison.ProImp
  prior_init_args: keep
  init_args: {hidden: [256, 256, 256], width: 128}
data:
  init_args: {batch_size: 1024}
trainer:
  pooled: true
  phases:
    - {name: samples, rounds: 1, local_epochs: 25}
    - {name: prototypes, rounds: 1, local_epochs: 50}
  callbacks: []
  evaluate_every: 1
  checkpoint_every: 1
