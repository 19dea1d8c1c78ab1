# Multi-Krum: the mean of the updates that lie closest to others.
trainer:
  callbacks+:
    - class_path: callbacks.robust.Krum
      init_args:
        attackers: 0.2
