"""W7: one learner's ingest and broadcast, beside bare ZeroMQ."""
