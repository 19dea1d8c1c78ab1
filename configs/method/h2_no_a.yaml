# H²-FedMVC without component A: no consensus pre-training, so neither of the first two phases.
include: method/h2
trainer:
  phases:
    - {name: leader, rounds: 5, local_epochs: 25}
    - {name: gate, rounds: 2, local_epochs: 25}
