"""Benchmarks of off-policy evaluation."""
