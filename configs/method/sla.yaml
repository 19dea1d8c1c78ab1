# One part of FedCVU alone: selective layer aggregation.
trainer:
  callbacks+:
    - class_path: callbacks.sla.SLA
      # Clients' agreement on real video is 0.01 to 0.1. With these, a block is weakly synchronised from 0.036 on.
      init_args: {agreement_threshold: 0.05, sharpness: 50}
