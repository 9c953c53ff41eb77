"""The compiled step on a GPU: a recorded program, fused by `torch.compile` and replayed as a CUDA graph."""
