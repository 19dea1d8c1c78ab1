# One part of FedCVU alone: selective layer aggregation.
trainer:
  callbacks+:
    - class_path: callbacks.sla.SLA
