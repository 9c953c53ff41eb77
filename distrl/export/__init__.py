"""A run's policy as one ONNX file. `writing` tells the story, and `step` is what the file computes."""
