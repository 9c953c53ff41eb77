"""Keeps one wild reward out of the replay, where it would set the critic's scale for good."""

from dataclasses import replace

import numpy as np

from distrl.algorithms.alphazero.layout import SO_FAR, SO_FAR_CLIP
from distrl.core.fragment import Fragment
from distrl.core.moments import Moments
from distrl.core.rewards import RewardScale

_LIMITS = 10.0  # a search's value may lie so many of a reward's limit beyond the usual values


def limited(batch: Fragment, scale: RewardScale, moments: Moments, is_bounded: bool) -> Fragment:
    """Limits the rewards, and what was made of real or simulated ones: returns so far, and searches' values.

    `moments` are those of the value targets, and of the two columns of `SO_FAR`.
    """
    limit = scale.limit * bool(scale.size)
    spread = SO_FAR_CLIP * np.sqrt(moments.variance) * bool(moments.count)
    most_value, _, most_return = np.abs(moments.mean) + spread + _LIMITS * limit
    so_far = batch[SO_FAR].copy()
    steps, returns = so_far[..., 0].astype(float), so_far[..., 1]
    most = np.minimum(steps * scale.size + limit, most_return if moments.count else np.inf)
    so_far[..., 1] = returns.clip(-most, most)
    arrays = {SO_FAR: so_far}
    if not is_bounded:
        for name, most in (("reward", limit), ("search_value", most_value)):
            arrays[name] = batch[name].astype(float).clip(-most, most).astype(np.float32)
    return replace(batch, arrays=batch.arrays | arrays)
