# What `make demo` runs: three methods on the synthetic clips, with one seed. It needs no data and no download.
title: Three methods on synthetic clips
options: --config demo --trainer.checkpoint_every 5
methods:
  FedAvg: --config method/fedavg
  FedCVU: --config method/fedcvu
  Ridge: --config method/ridge
baseline: FedAvg
