"""A real run, between network namespaces, under a seeded schedule of faults."""
