"""Off-policy evaluation: the value of a trained policy, from logged episodes."""
