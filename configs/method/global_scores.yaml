# Beside a method whose clients keep layers of their own: also score the clients with the global model.
trainer:
  callbacks+:
    - class_path: callbacks.rivals.Rivals
      init_args: {alone: false, finetune_epochs: 0}
