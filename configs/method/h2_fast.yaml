# A small network for clustering, trained by contrast between views. It replaces the callbacks before it.
# Clients send one gradient a round, and the server's Adam steps with it.
model:
  class_path: fedclust.SpectralClient
  prior_init_args: keep
  init_args: {hidden: [128], width: null, temperature: 0.2, lr: 1.0}
data:
  init_args: {batch_size: 4096}
trainer:
  phases:
    - {name: contrast, rounds: 60, local_steps: 1}
    - {name: leader, rounds: 60, local_steps: 1}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
      init_args: {equalise: 0.5}
    - class_path: callbacks.spectral.SpectralContrast
    - class_path: callbacks.kmeans.FederatedKMeans
      init_args: {every: 20, starts: 16}
    - class_path: callbacks.fedopt.FedAdam
      init_args: {lr: 0.0015, epsilon: 1.0e-8}
  evaluate_every: 10
  checkpoint_every: 10
