"""The feedback capacity of a channel: the config that trains on it, and the policy's rate and plot."""
