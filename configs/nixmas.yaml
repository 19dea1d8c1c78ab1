# IXMAS actions with new views and occlusions (Weinland, Özuysal and Fua, ECCV 2010). Give --data.path.
# The cameras film the same performances, so subjects are held out as well as cameras.
model:
  class_path: fedcv.video.ActionClient
  init_args: {width: 96, depth: 2, lr: 4.0e-3, mirror: true}
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    num_clients: 12
    batch_size: 20  # two batches for a client's 37 or 38 clips
    unseen_cameras: [4, 5]
    test_subjects: [rk, tola]
trainer:
  rounds: 30
  local_epochs: 5
  lr_schedule: cosine
