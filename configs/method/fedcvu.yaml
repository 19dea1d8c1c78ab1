# FedCVU as published. SLA is last, so --trainer.callbacks.staleness 1 and the like reach it.
trainer:
  callbacks+:
    - class_path: callbacks.vs_norm.VSNorm
    - class_path: callbacks.cv_align.CVAlign
    - class_path: callbacks.sla.SLA
