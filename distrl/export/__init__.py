"""A run's policy as one ONNX file. Start at `writing`; `step` is what the file computes."""
