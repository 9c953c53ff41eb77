"""Whether spaces that were read from a file could be an environment's."""

import math

import numpy as np

from distrl.core.spaces import BoxActions, DiscreteActions, Spaces, action_leaves

MAX_SPACE_VALUES = 1 << 26  # of an observation or an action, with discrete values one-hot
_FLOATS, _INTEGERS = (
    {np.dtype(code).name for code in codes}
    for codes in (np.typecodes["Float"], np.typecodes["AllInteger"] + "?")
)


def require_coherent(spaces: Spaces) -> None:
    """Raises ValueError."""
    if not _are_coherent(spaces):
        raise ValueError("its spaces are not those of any environment")
    if max(sum(part.column.size for part in spaces.observation), spaces.layout.size) > MAX_SPACE_VALUES:
        raise ValueError(f"its spaces have over {MAX_SPACE_VALUES:,} values")


def _are_coherent(spaces: Spaces) -> bool:
    def fits(shape: tuple[int, ...], *flat: tuple[object, ...]) -> bool:
        return min(shape, default=0) >= 0 and all(len(one) == math.prod(shape) for one in flat)

    for part in spaces.observation:
        described = (part.choices, part.starts) if part.choices else ()
        if not fits(part.shape, *described) or min(part.choices, default=1) < 1:
            return False
        if not all(-(2**63) <= start < 2**63 for start in part.starts):
            return False
    for leaf in action_leaves(spaces.action):
        if isinstance(leaf, BoxActions):
            is_sound = fits(leaf.shape, leaf.low, leaf.high) and leaf.dtype in _FLOATS
        elif isinstance(leaf, DiscreteActions):
            is_sound = -(2**63) <= leaf.start < 2**63
        else:
            is_sound = fits(leaf.shape, leaf.choices, leaf.starts) and leaf.dtype in _INTEGERS
            is_sound &= all(-(2**63) <= start < 2**63 for start in leaf.starts)
        if not is_sound:
            return False
    layout = spaces.layout
    return bool(spaces.observation) and layout.size > 0 and min(layout.branches, default=1) > 0
