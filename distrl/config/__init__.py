"""From a file, a preset and overrides to one checked, complete config."""
