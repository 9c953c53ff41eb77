"""Some whole episodes as named arrays: what a recording is made of, on the wire and on disk.

obs, obs/*              [step, ...]     raw, as the environment gave them
final_obs, final_obs/*  [episode, ...]  what the last step led to
action                  [step, value]   as `ActionValues` lays it out; not yet clipped to its bounds
log_prob                [step]          NaN where the policy has none
reward, reward/KEY      [step]          the second for a key of the info
action_mask             [step, choice]  if the policy has masks
choice                  [step, value]   behind the user's action connectors, `action` as it was before them
length, terminated      [episode]
seed                    [episode]       of its reset, or `NO_SEED`
"""

import zlib
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays, ArraySpec, is_observation

NO_SEED = -1


class ChunkSpec(BaseModel):
    """What all chunks of a recording share."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    spaces: Spaces
    columns: dict[str, ArraySpec]  # of one step
    action_connectors: list[JsonValue]

    @property
    def episode_columns(self) -> dict[str, ArraySpec]:
        finals = {f"final_{name}": spec for name, spec in self.columns.items() if is_observation(name)}
        whole = ArraySpec((), "int64")
        return finals | {"length": whole, "seed": whole, "terminated": ArraySpec((), "bool")}

    def check(self, chunk: Arrays) -> None:
        """Raises ValueError."""
        if chunk.keys() != {*self.columns, *self.episode_columns}:
            raise ValueError(f"recorded episodes have the arrays {sorted(chunk)}")
        lengths, steps = chunk["length"], chunk["reward"].size
        for count, columns in ((steps, self.columns), (lengths.size, self.episode_columns)):
            for name, spec in columns.items():
                if ArraySpec(chunk[name].shape, chunk[name].dtype.name) != spec.batched(count):
                    raise ValueError(f"'{name}' of recorded episodes has the wrong shape or type")
        if not steps or lengths.sum() != steps or not ((lengths > 0) & (lengths <= steps)).all():
            raise ValueError("the lengths of recorded episodes do not add up to their steps")

    def only(self, chunk: Arrays, kept: Array) -> Arrays:
        """The episodes where `kept` [episode] holds."""
        steps = kept.repeat(chunk["length"])
        return {name: array[steps if name in self.columns else kept] for name, array in chunk.items()}


def fingerprints(chunk: Arrays) -> Iterator[tuple[int, int]]:
    """An episode with another's seed, actions, probabilities and rewards is the same one again."""
    steps = np.column_stack([chunk["action"], chunk["log_prob"], chunk["reward"]])
    for seed, episode in zip(chunk["seed"], np.split(steps, chunk["length"].cumsum()[:-1]), strict=True):
        yield int(seed), zlib.crc32(episode.tobytes())
