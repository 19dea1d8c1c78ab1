# The simplest baseline for clustering: k-means on the joined views. It is given the pooled data.
model:
  class_path: fedclust.JoinedClient
  prior_init_args: keep
trainer:
  pooled: true
  phases:
    - {name: solve, rounds: 1, train: false}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
      init_args: {equalise: 0.5}
    - class_path: callbacks.kmeans.FederatedKMeans
      init_args: {steps: 30, starts: 4}
