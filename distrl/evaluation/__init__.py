"""Evaluates a policy by playing episodes or a match, which can be recorded and filmed."""
