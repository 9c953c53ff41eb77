"""Plays a policy for whole episodes and matches, and films it."""
