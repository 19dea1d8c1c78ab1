# The mean of each coordinate without its extremes.
trainer:
  callbacks+:
    - class_path: callbacks.robust.TrimmedMean
      init_args:
        attackers: 0.2
