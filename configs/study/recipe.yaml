# The default clustering recipe beside its two simplest baselines. Give --root, the folder with the .mat files.
title: Clustering on eleven data sets
options: --config multiview --data.num_clients 12
methods:
  k-means: --config method/kmeans
  Linear CCA: --config method/linear_cca
  Default: --config method/cca
grid:
  data:
    100leaves: --data.path {root}/100leaves.mat
    NGs: --data.path {root}/NGs.mat
    Scene-15: --data.path {root}/Scene-15.mat
    Handwritten: --data.path {root}/Handwritten.mat
    BBCSport: --data.path {root}/layouts/BBCSport_sparse_T.mat
    3sources: --data.path {root}/layouts/3sources_sparse_extra.mat
    MSRC: --data.path {root}/layouts/MSRC_v1_fea.mat
    Cora: --data.path {root}/layouts/Cora_named_views.mat
    MNIST-USPS: --data.path {root}/MNIST_USPS.mat --data.num_clients 24
    BDGP: --data.path {root}/BDGP.mat
    Fashion: --data.path {root}/Fashion_rebuilt.mat --data.num_clients 48
    BDGP, non-IID: --data.path {root}/BDGP.mat --data.dirichlet_alpha 0.5 --data.classes_per_client 3
seeds: [0, 1, 2]
baseline: k-means
