# Frame differences alone, and no augmentation. Put it after a data config for actions.
model:
  init_args: {crop: 1, mirror: false}
data:
  init_args:
    encoder:
      class_path: fedcv.video.MotionEncoder
