"""The replay buffer: `buffer` stores steps, `sampler` and `inputs` make batches, and `blocks` saves it."""
