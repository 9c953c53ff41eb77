"""Judging a policy from logged episodes: datasets, Q models and estimators."""
