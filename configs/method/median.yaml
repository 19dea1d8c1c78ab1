# The median of each coordinate, in place of the mean.
trainer:
  callbacks+:
    - class_path: callbacks.robust.Median
