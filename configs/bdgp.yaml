# BDGP: 2,500 fruit-fly embryos, in a visual and a textual view. Give --data.path.
include: multiview
data:
  init_args:
    num_clients: 12
