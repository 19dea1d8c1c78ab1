# MCAD (Li et al., WACV 2017) with FedCVU's settings. Give --data.path. It downloads Wan 2.1's VAE.
# The subjects are split as in the data set's own protocol. The paper does not name its unseen cameras, so those are ours.
model:
  class_path: fedcv.video.ActionClient
data:
  class_path: fedcv.video.ClipDataModule
  init_args:
    unseen_cameras: [PTZ04, PTZ06]
    test_subjects: [ID0001, ID0003, ID0004, ID0013, ID0014, ID0016, ID0018, ID0027]
    skip_absent_subjects: true
    encoder:
      class_path: fedcv.video.VideoVAE
trainer:
  rounds: 100
  precision: bf16-mixed
include: model/paper
