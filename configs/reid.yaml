# Re-identification on any clips whose label is the person, or on Market-1501's folders. Give --data.path.
# It downloads DINOv2-small, and needs the encoders extra.
model:
  class_path: fedcv.video.ReIDClient
  init_args:
    lr: 4.0e-3
    loss_weights: {compactness: 100}
data:
  class_path: fedcv.video.ReIDDataModule
  init_args:
    batch_size: 64
    sampled_tokens: 1
    encoder:
      class_path: fedcv.video.ImageEncoder
      init_args: {name: facebook/dinov2-small, layers: [5], pooling: [5, 1], frames: 16, size: [140, 56]}
trainer:
  rounds: 20
  local_epochs: 2
  lr_schedule: cosine
include: method/calibrate
