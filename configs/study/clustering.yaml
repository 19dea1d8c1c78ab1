# The default clustering recipe, by the ratio of multi-view to single-view clients, and under skew.
# Its baselines, k-means and linear CCA, run at 1:1.
# Give --root, the folder with MNIST_USPS.mat, BDGP.mat and Fashion_rebuilt.mat.
title: Clustering by ratio and skew
options: --trainer.evaluate_every 20 --trainer.checkpoint_every 60
methods:
  MNIST-USPS at 2:1: --config mnist_usps --data.path {root}/MNIST_USPS.mat --data.multi_view_fraction 0.67
  MNIST-USPS at 1:1: --config mnist_usps --data.path {root}/MNIST_USPS.mat
  MNIST-USPS at 1:2: --config mnist_usps --data.path {root}/MNIST_USPS.mat --data.multi_view_fraction 0.33
  MNIST-USPS, non-IID: >
    --config mnist_usps --data.path {root}/MNIST_USPS.mat --data.dirichlet_alpha 0.5 --data.classes_per_client 5
  BDGP at 2:1: --config bdgp --data.path {root}/BDGP.mat --data.multi_view_fraction 0.67
  BDGP at 1:1: --config bdgp --data.path {root}/BDGP.mat
  BDGP at 1:2: --config bdgp --data.path {root}/BDGP.mat --data.multi_view_fraction 0.33
  BDGP, non-IID: --config bdgp --data.path {root}/BDGP.mat --data.dirichlet_alpha 0.5 --data.classes_per_client 3
  Fashion at 1:1: --config fashion --data.path {root}/Fashion_rebuilt.mat
  MNIST-USPS, k-means: --config mnist_usps --config method/kmeans --data.path {root}/MNIST_USPS.mat
  MNIST-USPS, linear CCA: --config mnist_usps --config method/linear_cca --data.path {root}/MNIST_USPS.mat
  BDGP, k-means: --config bdgp --config method/kmeans --data.path {root}/BDGP.mat
  BDGP, linear CCA: --config bdgp --config method/linear_cca --data.path {root}/BDGP.mat
  Fashion, k-means: --config fashion --config method/kmeans --data.path {root}/Fashion_rebuilt.mat
  Fashion, linear CCA: --config fashion --config method/linear_cca --data.path {root}/Fashion_rebuilt.mat
seeds: [0, 1, 2]
tables:
  MNIST-USPS:
    methods: [MNIST-USPS at 2:1, MNIST-USPS at 1:1, MNIST-USPS at 1:2, "MNIST-USPS, non-IID",
      "MNIST-USPS, k-means", "MNIST-USPS, linear CCA"]
    baseline: MNIST-USPS at 1:1
  BDGP:
    methods: [BDGP at 2:1, BDGP at 1:1, BDGP at 1:2, "BDGP, non-IID", "BDGP, k-means", "BDGP, linear CCA"]
    baseline: BDGP at 1:1
  Fashion, rebuilt:
    methods: [Fashion at 1:1, "Fashion, k-means", "Fashion, linear CCA"]
