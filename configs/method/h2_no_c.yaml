# H²-FedMVC without component C: no social learning, so clients start every round from the global models.
include: method/h2
trainer:
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.consensus.Consensus
    - class_path: callbacks.kmeans.FederatedKMeans
    - class_path: callbacks.moe.MixtureOfExperts
