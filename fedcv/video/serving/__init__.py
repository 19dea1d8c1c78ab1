"""A trained model on new footage: labels, scores, timelines and ONNX."""
