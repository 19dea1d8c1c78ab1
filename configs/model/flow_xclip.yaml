# Optical flow and X-CLIP (Ni et al., ECCV 2022) side by side. Put it after a data config for actions.
# It downloads the model, and needs the encoders extra.
data:
  init_args:
    encoder:
      class_path: fedcv.video.JoinedEncoder
      init_args:
        parts:
          - class_path: fedcv.video.FlowEncoder
          - class_path: fedcv.video.VideoEncoder
            init_args: {name: microsoft/xclip-base-patch32}
