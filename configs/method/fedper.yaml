# FedPer: the head stays with each client.
trainer:
  callbacks+:
    - class_path: callbacks.fedper.FedPer
