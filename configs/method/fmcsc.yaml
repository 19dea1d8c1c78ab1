# FMCSC (Chen et al., NeurIPS 2024), the predecessor of H²-FedMVC: its component A, and then k-means.
model:
  class_path: fedclust.AutoencoderClient
  prior_init_args: keep
  init_args: {hidden: [500, 500, 2000], width: 20, temperature: 0.5, lr: 3.0e-4}
data:
  init_args: {batch_size: 256}
trainer:
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 250, in_turn: true}
    - {name: contrast, rounds: 5, local_epochs: 25}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.consensus.Consensus
      init_args: {temperature: 0.5, pretrain_on: first}
    - class_path: callbacks.kmeans.FederatedKMeans
      init_args: {phases: [contrast]}
  evaluate_every: 1
  checkpoint_every: 1
