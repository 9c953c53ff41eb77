"""Reads observations, action masks and reward signals from what environments return."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.core.specs import CENTRAL, MASK, Array, Arrays, Column
from distrl.envs.masks import MaskReader, MaskSource, find_mask
from distrl.envs.observations import ObservationReader, PrecisionCheck
from distrl.envs.results import scalars

if TYPE_CHECKING:  # workers do without pydantic
    from distrl.core.spaces import Spaces


class StepReader:
    """Holds the readers for one run's spaces.

    Methods named `listed` take a list with an item for each environment. Those named `batched` take what a
    vector environment returns. Both give arrays [env, ...].
    """

    def __init__(
        self,
        spaces: "Spaces",
        mask_source: MaskSource,
        signal_keys: Mapping[str, str],
        is_central: bool = False,
    ) -> None:
        """`signal_keys` maps each column that comes from the info, such as a further reward, to its key.

        If the critic `is_central`, a batch of agents adds the column `CENTRAL` to their observations.
        """
        self.mask_source = mask_source
        parts = spaces.named_parts(without_mask=mask_source == "observation")
        self.observations = ObservationReader(parts)
        self.columns = {name: part.column for name, part in parts.items()}  # what `observations` gives
        self.masks = None if mask_source == "none" else MaskReader(spaces.action)
        self.agents = spaces.agents
        self.central = (spaces.central.source, spaces.central.size) if is_central and spaces.central else None
        self.batch_columns = self.columns | ({CENTRAL: Column((self.central[1],))} if self.central else {})
        self.signal_keys = signal_keys
        self.refuses_late_mask = False
        self.precision = PrecisionCheck(parts.values())

    def listed_masks(
        self, envs: Sequence[Any], observations: Sequence[Any], infos: Sequence[Any]
    ) -> Array | None:
        if self.masks is None:
            return None
        given = zip(envs, observations, infos, strict=True)
        return self.masks.listed([find_mask(self.mask_source, *one) for one in given])

    def batched_masks(self, observations: Any, info: Mapping[str, Any], acting: Array) -> Array | None:
        if self.masks is None:
            return None
        if not acting.any():
            return np.ones((len(acting), self.masks.size), bool)
        if self.mask_source == "info" and not np.all(info.get(f"_{MASK}", True) | ~acting):
            info = {}  # one of the environments gave none
        return self.masks.batched(find_mask(self.mask_source, None, observations, info), acting)

    def listed_signals(self, infos: Sequence[Any]) -> Arrays:
        """A signal is 0 in a step whose info lacks its key."""
        return {
            column: scalars([look_up(info or {}, key)[0] for info in infos], f"info['{key}']")
            for column, key in self.signal_keys.items()
        }

    def batched_signals(self, info: Mapping[str, Any], done: Array) -> Arrays:
        signals = {}
        for column, key in self.signal_keys.items():
            signals[column] = _batched_signal(info, key, len(done))
            if "final_info" in info:  # of the step that ended an episode, when the same call resets
                signals[column][done] = _batched_signal(info["final_info"], key, len(done))[done]
        return signals


def look_up(info: Mapping[str, Any], key: str) -> tuple[Any, Any]:
    """Returns the value, and a vector environment's flags of who gave it. Dots lead into nested dicts.

    A number after the last dot picks from a vector.
    """
    head, _, rest = key.partition(".")
    if key not in info and rest and isinstance(info.get(head), Mapping):
        return look_up(info[head], rest)
    if key not in info and rest.isdecimal() and head in info:
        vector = info[head] if hasattr(info[head], "shape") else np.asarray(info[head])
        return vector[..., int(rest)], info.get(f"_{head}", True)
    return info.get(key, 0.0), info.get(f"_{key}", True)


def _batched_signal(info: Mapping[str, Any], key: str, envs: int) -> Array:
    values, present = look_up(info, key)
    given = scalars([values] * envs if np.isscalar(values) else list(values), f"info['{key}']")
    return np.where(present, given, 0.0)
