# For federations with unlabelled cameras: they join later, and count for less.
trainer:
  callbacks+:
    - class_path: callbacks.labels_first.LabelsFirst
