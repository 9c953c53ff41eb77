"""The parts of `distrl ope`: its `flags`, the `text` that it prints, and the file `per_episode`."""
