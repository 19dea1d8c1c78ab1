# Our clustering recipe, and the default: generalised CCA from sums. It replaces the callbacks before it.
model:
  class_path: fedclust.CCAClient
  prior_init_args: keep
  init_args: {random_features: 1500}
data:
  init_args: {batch_size: 4096}
trainer:
  phases:
    - {name: solve, rounds: 5, train: false}
  callbacks:
    - class_path: callbacks.cca.CCAEnsemble
  evaluate_every: 5
  checkpoint_every: 1
