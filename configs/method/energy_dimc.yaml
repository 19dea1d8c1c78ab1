# Energy-DIMC, which is central. It is shorter than its release.
model:
  class_path: fedclust.comparison.EnergyDIMC
  prior_init_args: keep
  init_args: {langevin_steps: 10}
data:
  init_args: {batch_size: 256}
trainer:
  pooled: true
  phases:
    - {name: pretrain, rounds: 1, local_epochs: 20}
    - {name: align, rounds: 1, local_epochs: 30}
  callbacks: []
  evaluate_every: 1
  checkpoint_every: 1
