# Train ResNet-18 (He et al., CVPR 2016) on pixels, from its second stage on. Put it after a data config, whose encoder's
# frames and size it keeps. It downloads the model, and needs the encoders extra. These settings are not tuned.
model:
  init_args: {backbone: microsoft/resnet-18, train_from: 2, lr: 3.0e-4, label_smoothing: 0.1}
data:
  init_args:
    encoder:
      class_path: fedcv.video.Pixels
      prior_init_args: keep
trainer:
  local_epochs: 1
  precision: auto
