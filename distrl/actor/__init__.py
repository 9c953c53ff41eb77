"""Steps environments with the newest policy, and sends fragments to the learner."""
