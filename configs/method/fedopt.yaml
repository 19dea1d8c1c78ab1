# FedOpt with Adam on the server. fedyogi, fedadagrad and fedavgm are its other forms.
trainer:
  callbacks+:
    - class_path: callbacks.fedopt.FedAdam
      init_args:
        lr: 0.003
