"""The learner's store of past steps: `buffer` holds them, `sampler` draws them, `blocks` saves them."""
