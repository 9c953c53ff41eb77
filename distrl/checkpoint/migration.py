"""Brings the arrays of an older checkpoint to the current format."""

import re

from distrl.config.schema import Config
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays

_VARIANCES = re.compile(
    r"(statistics/normalize(#\d+)?|learning/returns|learning/connectors/rnd(#\d+)?/(inputs|errors))/variance"
)
_IMPLIED_VARIANCE = 1e-8


def from_format_4(arrays: Arrays, config: Config, spaces: Spaces) -> Arrays:
    """Format 4 implies a term of each variance, and PPO's policy there has outputs that predict the mask."""
    migrated = dict(arrays)
    predicts_mask = config.algorithm == "ppo" and config.action_mask in ("info", "method")
    last_layer = f"policy.layers.{len(config.network.hidden)}."
    for name, array in arrays.items():
        if _VARIANCES.fullmatch(name):
            migrated[name] = array + _IMPLIED_VARIANCE
        elif predicts_mask and name.rpartition("/")[2].startswith(last_layer) and array.ndim:
            migrated[name] = array[: spaces.layout.size]
    return migrated
