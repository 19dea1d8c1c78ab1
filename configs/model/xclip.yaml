# X-CLIP (Ni et al., ECCV 2022) in place of optical flow. Put it after a data config for actions.
# It downloads the model, and needs the encoders extra.
model:
  init_args: {mirror: false}
data:
  init_args:
    encoder:
      class_path: fedcv.video.VideoEncoder
      init_args: {name: microsoft/xclip-base-patch32}
