"""Turns a file or preset and its overrides into one validated config."""
