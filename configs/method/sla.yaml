# One part of FedCVU alone: selective layer aggregation.
trainer:
  callbacks+:
    - class_path: callbacks.sla.SLA
      init_args:
        mandatory: 2
        budget: null  # half of the model, unless the mandatory blocks and one other need more
        weak_share: 0.5
        sketch_width: 512
        # Agreement on real video soon falls below 0.1. With these, a block is weak unless clients disagree on it.
        agreement_threshold: 0
        sharpness: 50
