"""A trained clustering model on new samples: assignments, scores and ONNX."""
