# FedCVU as published. SLA is last, so --trainer.callbacks.staleness 1 and the like reach it.
trainer:
  callbacks+:
    - class_path: callbacks.vs_norm.VSNorm
    - class_path: callbacks.cv_align.CVAlign
    - class_path: callbacks.sla.SLA
      # Clients' agreement on real video is 0.01 to 0.1. With these, a block is weakly synchronised from 0.036 on.
      init_args: {agreement_threshold: 0.05, sharpness: 50}
