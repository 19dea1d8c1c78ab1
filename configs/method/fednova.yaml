# FedNova: each client's change counts by its samples, however many steps it took.
trainer:
  callbacks+:
    - class_path: callbacks.fednova.FedNova
