"""The works on a GPU: G1, G2, G3 and G5."""
