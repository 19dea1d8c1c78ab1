# NUS-WIDE: 5,000 web images in five views. Give --data.path. We have no copy, so this config is untried.
include: multiview
data:
  init_args:
    num_clients: 24
