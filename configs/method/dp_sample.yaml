# Differential privacy for one sample. Give this overlay last, and then --trainer.callbacks.epsilon.
trainer:
  callbacks+:
    - class_path: callbacks.dp.SampleDP
      init_args:
        epsilon: 8.0
