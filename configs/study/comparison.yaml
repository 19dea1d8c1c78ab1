# H²-FedMVC, the seven methods that it is compared with, and ours, by the ratio of multi-view to single-view clients.
# Give --root, the folder with the data sets. All of it takes days of one core: choose a part with --only.
title: Multi-view clustering without labels
methods:
  k-means: --config method/kmeans
  Linear CCA: --config method/linear_cca
  Default recipe: --config method/cca
  h2_fast: --config method/h2_fast
  FedDMVC: --config method/feddmvc
  FCUIF: --config method/fcuif
  HFMVC: --config method/hfmvc
  DSIMVC: --config method/dsimvc
  ProImp: --config method/proimp
  HCP-IMSC: --config method/hcp_imsc
  Energy-DIMC: --config method/energy_dimc
  FMCSC: --config method/fmcsc
  H²-FedMVC: --config method/h2
grid:
  data:
    BDGP: --config bdgp --data.path {root}/BDGP.mat
    MNIST-USPS: --config mnist_usps --data.path {root}/MNIST_USPS.mat
    Fashion: --config fashion --data.path {root}/Fashion_rebuilt.mat
    NUSWIDE: --config nuswide --data.path {root}/NUSWIDE.mat
  ratio:
    "2:1": --data.multi_view_fraction 0.67
    "1:1": --data.multi_view_fraction 0.5
    "1:2": --data.multi_view_fraction 0.33
seeds: [0, 1, 2]
scores: [acc, nmi]
baseline: H²-FedMVC
