# H²-FedMVC on BDGP without each of its components, and its predecessor. Give --data.path.
title: H²-FedMVC's components on BDGP
options: --config bdgp
methods: [h2, h2_no_a, h2_no_b, h2_no_c, h2_no_d, fmcsc, cca, linear_cca, kmeans]
seeds: [0, 1, 2]
baseline: h2
