"""What the final policy scores: the reference table, lag, actor count, and the defaults."""
