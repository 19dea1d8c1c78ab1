# H²-FedMVC with the paper's architecture and schedule, and without labels. It replaces the callbacks before it.
model:
  class_path: fedclust.AutoencoderClient
  prior_init_args: keep
  init_args: {hidden: [500, 500, 2000], width: 15, temperature: 0.6, lr: 1.0e-4}
data:
  init_args: {batch_size: 256}
trainer:
  precision: auto  # nearly all of its time goes on products of matrices
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 250, in_turn: true}
    - {name: contrast, rounds: 2, local_epochs: 25}
    - {name: leader, rounds: 5, local_epochs: 25}
    - {name: gate, rounds: 2, local_epochs: 25}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.consensus.Consensus
    - class_path: callbacks.kmeans.FederatedKMeans
    - class_path: callbacks.social.SocialLearning
    - class_path: callbacks.moe.MixtureOfExperts
  evaluate_every: 1
  checkpoint_every: 1
