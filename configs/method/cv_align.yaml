# One part of FedCVU alone: cross-view alignment.
trainer:
  callbacks+:
    - class_path: callbacks.cv_align.CVAlign
      init_args: {warmup_rounds: 20}
