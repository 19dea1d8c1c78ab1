# Differential privacy for a whole client. Give this overlay last, and then --trainer.callbacks.epsilon.
trainer:
  callbacks+:
    - class_path: callbacks.dp.ClientDP
      init_args:
        epsilon: 8.0
