"""Receives fragments, updates the policy, and owns the run."""
