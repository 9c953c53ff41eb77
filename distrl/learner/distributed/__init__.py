"""Several learner ranks that make each update together."""
