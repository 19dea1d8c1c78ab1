# Our recipe for re-identification: train the backbone, calibrate each camera, and end with discriminant analysis.
# Put it after market or reid, which calibrate.
include: model/stripes
model:
  init_args: {discriminant: true}
trainer:
  rounds: null
  phases:
    - {name: train, rounds: 200}
    - {name: discriminant, train: false}
  callbacks+:
    - class_path: callbacks.fewer_steps.FewerSteps
    - class_path: callbacks.link_identities.LinkIdentities
    - class_path: callbacks.discriminant.Discriminant
      init_args: {shrinkage: 1, match: true}
