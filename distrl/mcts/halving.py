"""Sequential halving (Karnin et al. 2013), as a table that a search reads one simulation at a time."""

import math

import numpy as np

from distrl.core.specs import Array


def halving_table(most_actions: int, simulations: int) -> Array:
    """[considered actions, simulation]: each simulation takes the best action with this many visits.

    An action that misses a round falls behind in visits, and so is out for good.
    """
    table = np.zeros((most_actions + 1, simulations), np.int32)
    table[1] = np.arange(simulations)
    for considered in range(2, most_actions + 1):
        phases, left = math.ceil(math.log2(considered)), considered
        sizes: list[int] = []  # of each round
        while sum(sizes) < simulations:
            sizes += [left] * max(1, simulations // (phases * left))
            left = max(2, left // 2)
        table[considered] = np.repeat(np.arange(len(sizes)), sizes)[:simulations]
    return table
