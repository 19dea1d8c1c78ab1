# Ditto: beside FedAvg, a personal model that is pulled towards the global one.
trainer:
  callbacks+:
    - class_path: callbacks.ditto.Ditto
      init_args:
        pull: 0.1
