# The reference without federation: all training data in one place, for the same number of epochs.
trainer:
  pooled: true
