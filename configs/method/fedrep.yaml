# FedRep: a local head and a shared body, trained one after the other.
trainer:
  callbacks+:
    - class_path: callbacks.fedrep.FedRep
      init_args:
        head_epochs: 1
