# FedProx: a pull towards the global model.
trainer:
  callbacks+:
    - class_path: callbacks.fedprox.FedProx
      init_args:
        mu: 0.01
