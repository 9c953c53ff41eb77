"""Search in a Gymnasium environment, on copies of its state that leave the real episode alone."""
