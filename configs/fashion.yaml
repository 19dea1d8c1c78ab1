# Multi-Fashion: 10,000 products in three views. Give --data.path.
include: multiview
data:
  init_args:
    num_clients: 48
