# One part of FedCVU alone: view-specific normalisation.
trainer:
  callbacks+:
    - class_path: callbacks.vs_norm.VSNorm
