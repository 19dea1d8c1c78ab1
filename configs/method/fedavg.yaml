# FedAvg is what the trainer does without callbacks.
trainer:
  callbacks+: []
