"""Turns a policy's output into an action: by sampling from its distribution, or by adding noise."""
