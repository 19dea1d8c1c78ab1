# Market-1501 (Zheng et al., ICCV 2015), with its own training, query and gallery sets. Give --data.path.
# Camera 6 is unseen, and each other camera is a client. It downloads ResNet-50, and needs the encoders extra.
model:
  class_path: fedcv.video.ReIDClient
  init_args:
    depth: 2
    lr: 4.0e-3
    loss_weights: {compactness: 100}
data:
  class_path: fedcv.video.ReIDDataModule
  init_args:
    unseen_cameras: [6]
    batch_size: 64
    sampled_tokens: 1
    encoder:
      class_path: fedcv.video.ImageEncoder
      init_args: {name: microsoft/resnet-50, layers: [2], pooling: [4, 1], frames: 1, size: [128, 64], batch_size: 32}
trainer:
  rounds: 10
  local_epochs: 2
  lr_schedule: cosine
  evaluate_every: 10
include: method/calibrate
