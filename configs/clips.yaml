# Any clip manifest. Give --data.path, and --data.unseen_cameras to score cameras that never train.
model:
  class_path: fedcv.video.ActionClient
data:
  class_path: fedcv.video.ClipDataModule
trainer:
  rounds: 30
  local_epochs: 2
  lr_schedule: cosine
