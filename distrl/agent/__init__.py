"""Builds an agent from a config, for training and as a loaded policy."""
