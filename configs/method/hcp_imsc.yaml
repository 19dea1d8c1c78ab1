# HCP-IMSC, which is central, and holds matrices of samples by samples.
model:
  class_path: fedclust.comparison.HCPIMSC
  prior_init_args: keep
  init_args: {iterations: 10}
trainer:
  pooled: true
  phases:
    - {name: solve, rounds: 1, train: false}
  callbacks:
    - class_path: callbacks.solve.Solve
  evaluate_every: 1
  checkpoint_every: 1
