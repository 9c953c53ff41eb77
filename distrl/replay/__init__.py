"""The learner's store of past steps: `ring` holds them, `sampler` draws them, `blocks` saves them."""
