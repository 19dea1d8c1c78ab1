# FedBuff: the server steps once half of the clients have finished, and does not wait for the others.
trainer:
  callbacks+:
    - class_path: callbacks.fedbuff.FedBuff
      init_args:
        lr: 1.0
