# MOON: contrast with the global and the previous model.
trainer:
  callbacks+:
    - class_path: callbacks.moon.MOON
      init_args:
        mu: 1.0
        temperature: 0.5
