# The baseline without federation: each client trains by itself.
trainer:
  callbacks+:
    - class_path: callbacks.rivals.TrainAlone
