# MCAD (Li et al., WACV 2017) with FedCVU's settings. Give --data.path. It downloads Wan 2.1's VAE.
# The paper names neither its unseen cameras nor its split of subjects, so those are ours.
model:
  class_path: fedcv.video.ActionClient
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    unseen_cameras: [PTZ04, PTZ06]
    encoder:
      class_path: fedcv.video.VideoVAE
trainer:
  rounds: 100
  precision: bf16-mixed
include: model/paper
