# FedCVU's twelve blocks at a size that one core trains in seconds: narrow, on four tokens a clip, and in batches of
# one size. Put it after nixmas, for whose clients ten steps are five epochs.
model:
  init_args: {width: 24, depth: 12, heads: 1, mlp_ratio: 2}
data:
  init_args:
    batch_size: 18
    drop_last: true
    encoder:
      class_path: fedcv.video.FlowEncoder
      init_args: {tokens: 4, differences: 8}
trainer:
  local_epochs: null
  local_steps: 10
