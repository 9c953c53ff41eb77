"""The actor, which steps environments with the newest policy and sends fragments to the learner.

Start reading at `loop`. It drives a `rollout`, which steps the environments that `batches` opens and writes
into a `buffer`. `launcher` starts and replaces actor processes, and `process` is their entry point.
"""
