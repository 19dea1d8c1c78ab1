# Whole scenes with several people. Give --data.path, and --data.unseen_cameras to score cameras that never train.
# It downloads X-CLIP (Ni et al., ECCV 2022), and needs the encoders extra.
model:
  class_path: fedcv.video.ActionClient
  init_args: {width: 96, depth: 2, lr: 4.0e-3}
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    encoder:
      class_path: fedcv.video.JoinedEncoder
      init_args:
        parts:
          - class_path: fedcv.video.FlowSummaryEncoder
          - class_path: fedcv.video.ZoomEncoder
trainer:
  rounds: 30
  local_epochs: 5
  lr_schedule: cosine
