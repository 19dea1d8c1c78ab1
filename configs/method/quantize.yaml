# Quantised weights in both directions, for use beside any method.
trainer:
  callbacks+:
    - class_path: callbacks.quantize.Quantize
      init_args:
        bits: 8
