# MNIST-USPS: 5,000 digits in two views. Give --data.path.
include: multiview
data:
  init_args:
    num_clients: 24
