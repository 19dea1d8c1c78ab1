# HeteroFL: a third of the clients train the whole model, a third half its width, and a third a quarter.
trainer:
  callbacks+:
    - class_path: callbacks.heterofl.HeteroFL
      init_args:
        ratios: [1.0, 0.5, 0.25]
