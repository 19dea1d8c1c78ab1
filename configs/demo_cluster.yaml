# The handwritten digits that scikit-learn bundles, split into two views. It needs no download.
data:
  class_path: fedclust.Digits
  init_args:
    num_clients: 8
include: method/cca
