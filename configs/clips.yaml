# Any clip manifest. Give --data.path, and --data.unseen_cameras to score cameras that never train.
model:
  class_path: fedcv.video.ActionClient
  init_args: {width: 96, depth: 2, lr: 4.0e-3}
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    encoder:
      class_path: fedcv.video.FlowSummaryEncoder
trainer:
  rounds: 30
  local_epochs: 5
  lr_schedule: cosine
