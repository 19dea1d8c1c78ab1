# MARS (Zheng et al., ECCV 2016) with FedCVU's settings. Give --data.path. It downloads Wan 2.1's VAE.
# The paper does not name its unseen cameras, so those are ours. Their queries are ranked against the whole gallery.
model:
  class_path: fedcv.video.ReIDClient
  init_args:
    embedding_dim: 512
    batch_softmax: false  # equation 6 has cross-entropy over all identities, and no triplets
    loss_weights: {triplet: 0}
data:
  class_path: fedcv.video.ReIDDataModule
  init_args:
    protocol: official
    unseen_cameras: [5, 6]
    batch_size: 32
    encoder:
      class_path: fedcv.video.VideoVAE
      init_args: {size: [256, 128], grid: [16, 8]}
trainer:
  rounds: 100
  precision: bf16-mixed
  evaluate_every: 10
include: model/paper
