# Beside any method: also score the clients with the global model, with that fine-tuned, and as if they trained alone.
trainer:
  callbacks+:
    - class_path: callbacks.rivals.Rivals
