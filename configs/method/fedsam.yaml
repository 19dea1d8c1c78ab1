# FedSAM: sharpness-aware local steps.
trainer:
  callbacks+:
    - class_path: callbacks.fedsam.FedSAM
      init_args:
        rho: 0.05
