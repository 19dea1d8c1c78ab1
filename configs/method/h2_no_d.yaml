# H²-FedMVC without component D: no mixture of experts, so a sample goes to its nearest centre.
include: method/h2
trainer:
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 250, in_turn: true}
    - {name: contrast, rounds: 2, local_epochs: 25}
    - {name: leader, rounds: 5, local_epochs: 25}
  callbacks:
    - class_path: callbacks.mixed_views.MixedViews
    - class_path: callbacks.consensus.Consensus
    - class_path: callbacks.kmeans.FederatedKMeans
    - class_path: callbacks.social.SocialLearning
