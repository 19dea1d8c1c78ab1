# FedBN. The video Transformer has only LayerNorm, so this keeps every type of norm local.
trainer:
  callbacks+:
    - class_path: callbacks.fedbn.FedBN
      init_args:
        all_norms: true
