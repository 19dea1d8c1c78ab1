# Secure sums: the server learns only totals.
trainer:
  callbacks+:
    - class_path: callbacks.secure_sum.SecureSum
