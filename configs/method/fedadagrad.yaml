# FedOpt with Adagrad on the server.
trainer:
  callbacks+:
    - class_path: callbacks.fedopt.FedAdagrad
      init_args:
        lr: 0.01
