# H²-FedMVC as its authors ran it: social learning ranks by accuracy, and the gate trains on true labels.
# This is not clustering. Only held-out samples are scored, under supervised/.
include: method/h2
data:
  init_args: {supervised: true}
