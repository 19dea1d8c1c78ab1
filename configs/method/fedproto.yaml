# FedProto: models stay local, and class means of the embeddings travel.
trainer:
  callbacks+:
    - class_path: callbacks.fedproto.FedProto
      init_args:
        pull: 0.01
