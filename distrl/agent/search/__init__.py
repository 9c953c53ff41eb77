"""Connects a searching algorithm to real environments: in training, in a loaded policy, and in matches."""
