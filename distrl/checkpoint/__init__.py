"""What a run stores on disk: its directory, its checkpoints and its replay buffer."""
