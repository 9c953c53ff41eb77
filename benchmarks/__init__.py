"""Speed and score measurements. See docs/reference/benchmarks.md."""
