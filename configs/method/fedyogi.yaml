# FedOpt with Yogi on the server.
trainer:
  callbacks+:
    - class_path: callbacks.fedopt.FedYogi
      init_args:
        lr: 0.003
