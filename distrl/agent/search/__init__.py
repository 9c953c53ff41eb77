"""Joins a searching algorithm to real environments: in training, for a loaded policy, and in matches."""
