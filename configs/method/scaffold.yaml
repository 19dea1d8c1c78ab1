# SCAFFOLD: control variates against client drift. Traffic doubles.
trainer:
  callbacks+:
    - class_path: callbacks.scaffold.Scaffold
