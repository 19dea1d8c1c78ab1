# FedCVU with no mandatory blocks, blocks that take turns, and two bits a value in both directions. Clients take steps
# of half the size, so that they drift less, and the server's step makes up for it.
trainer:
  lr_scale: 0.5
  callbacks+:
    - class_path: callbacks.fedopt.FedAvgM
      init_args: {lr: 2, momentum: 0.3}
    - class_path: callbacks.quantize.Quantize
      init_args: {bits: 2}
    - class_path: callbacks.vs_norm.VSNorm
    - class_path: callbacks.cv_align.CVAlign
    - class_path: callbacks.sla.SLA
      init_args: {mandatory: 0, budget: null, staleness: 1, sketch_width: 256, weak_weight: 0}
