# Synthetic data: rendered stick figures in front of five virtual cameras. It needs no download.
model:
  class_path: fedcv.video.ActionClient
data:
  class_path: fedcv.video.SyntheticClips
  init_args:
    num_clients: 6
    unseen_cameras: [2, 4]
    test_subjects: [s10, s11, s12]
trainer:
  rounds: 15
  local_epochs: 2
  lr_schedule: cosine
