# A simple baseline for clustering: linear generalised CCA, and then k-means.
include: method/cca
model:
  init_args: {random_features: 0}
trainer:
  callbacks:
    - class_path: callbacks.cca.CCAClustering
      init_args: {steps: 0, repeats: 0}
