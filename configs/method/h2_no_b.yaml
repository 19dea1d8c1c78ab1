# H²-FedMVC without component B: the centres start as random directions.
include: method/h2
trainer:
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.consensus.Consensus
    - class_path: callbacks.kmeans.FederatedKMeans
      init_args: {init: random}
    - class_path: callbacks.social.SocialLearning
    - class_path: callbacks.moe.MixtureOfExperts
