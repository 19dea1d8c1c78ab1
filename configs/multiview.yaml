# Any multi-view data set. Give --data.path, and --model.num_clusters if it has no labels.
data:
  class_path: fedclust.MultiViewDataModule
include: method/cca
