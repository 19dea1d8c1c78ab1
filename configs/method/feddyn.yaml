# FedDyn: dynamic regularisation.
trainer:
  callbacks+:
    - class_path: callbacks.feddyn.FedDyn
      init_args:
        alpha: 1.0  # the paper's 0.01 is too weak to steer AdamW's steps
