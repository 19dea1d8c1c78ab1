# Ridge regression on fixed features, solved from sums. For re-identification it is discriminant analysis.
model:
  init_args: {backbone: fixed}
trainer:
  rounds: null
  phases:
    - {name: ridge, rounds: 5, train: false}
  evaluate_every: 5
  callbacks+:
    - class_path: callbacks.ridge.Ridge
      init_args: {unknown: true}
