"""Models of a target policy's Q values, each fitted without the episodes that it scores."""
