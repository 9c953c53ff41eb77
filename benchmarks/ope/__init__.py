"""Judging policies from logged episodes."""
