# FedAvg with momentum on the server.
trainer:
  callbacks+:
    - class_path: callbacks.fedopt.FedAvgM
      init_args:
        momentum: 0.5
