# For re-identification: the first three stages of ResNet-18, pooled in four stripes, trained in many short rounds.
# Tuned within Market-1501's training identities. It downloads the model, and needs the encoders extra.
include: model/resnet18
model:
  init_args:
    layers: [2, 3]
    stripes: 4
    lr: 3.0e-3
    temperature: 0.07
    loss_weights: {triplet: 0}
    shift: 0.06
    erase: 0.4
    relight: 0.2
    both_sides: true
data:
  init_args:
    batch_size: 32
    instances: 1
    encoder:
      init_args: {size: [128, 64]}
trainer:
  rounds: 200
  local_epochs: null
  local_steps: 8
  warmup_rounds: 10
  keep_optimizer_state: true
  evaluate_every: 1000
