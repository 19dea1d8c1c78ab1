# Standardise latents for each camera. An unseen camera calibrates on its own test clips, without their labels.
data:
  init_args: {calibration: test}
trainer:
  callbacks+:
    - class_path: callbacks.calibrate.Calibrate
