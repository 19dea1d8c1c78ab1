# FedCVU with blocks that take turns, momentum on the server, and two bits a value in both directions.
trainer:
  callbacks+:
    - class_path: callbacks.fedopt.FedAvgM
      init_args: {momentum: 0.7}
    - class_path: callbacks.quantize.Quantize
      init_args: {bits: 2}
    - class_path: callbacks.vs_norm.VSNorm
    - class_path: callbacks.cv_align.CVAlign
    - class_path: callbacks.sla.SLA
      init_args: {staleness: 1, sketch_width: 256, weak_weight: 0}
