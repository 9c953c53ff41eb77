"""A run's metrics: their names, their files and endpoints, and the bottleneck that they show."""
