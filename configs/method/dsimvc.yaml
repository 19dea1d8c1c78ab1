# DSIMVC, which is central. Its contrast has the release's schedule for MNIST-USPS, on a smaller network.
model:
  class_path: fedclust.comparison.DSIMVC
  prior_init_args: keep
  init_args: {hidden: [256], width: 256, lr: 1.0e-3}
data:
  init_args: {batch_size: 256}
trainer:
  pooled: true
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 30}
    - {name: helper, rounds: 1, local_epochs: 80}
    - {name: weigh, rounds: 1, local_steps: 200}
  callbacks: []
  evaluate_every: 1
  checkpoint_every: 1
