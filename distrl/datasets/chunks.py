"""Pieces of episodes as named arrays: what a recording is made of, on the wire and on disk.

A piece is a whole episode, or a stretch of one. To wait for an episode's end would take memory without bound,
and leave out the long episodes of a run that stops.

obs, obs/*              [step, ...]     raw, as the environment gave them
final_obs, final_obs/*  [ended, ...]    what the last step led to, for each piece that is not open
action                  [step, value]   as `ActionValues` lays it out; not yet clipped to its bounds
log_prob                [step]          NaN where the policy has none
reward, reward/KEY      [step]          the second for a key of the info
action_mask             [step, choice]  if the policy has masks
choice                  [step, value]   behind the user's action connectors, `action` as it was before them
length, terminated      [piece]
is_open                 [piece]         its episode goes on
id, start               [piece]         its episode's number, and the steps of that before this piece
seed                    [piece]         of its episode's reset, or `NO_SEED`
"""

import math
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from distrl.core.action_values import ActionValues
from distrl.core.script_code import SCRIPT_PREFIX
from distrl.core.spaces import Spaces, require_coherent
from distrl.core.specs import MASK, Array, Arrays, ArraySpec, is_observation

NO_SEED = -1
PIECE_COLUMNS = {
    **dict.fromkeys(("length", "id", "start", "seed"), ArraySpec((), "int64")),
    **dict.fromkeys(("terminated", "is_open"), ArraySpec((), "bool")),
}


class ChunkSpec(BaseModel):
    """What all chunks of a recording share."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    spaces: Spaces
    columns: dict[str, ArraySpec]  # of one step
    action_connectors: list[JsonValue]

    @property
    def final_columns(self) -> dict[str, ArraySpec]:
        return {f"final_{name}": spec for name, spec in self.columns.items() if is_observation(name)}

    def require_coherent(self) -> None:
        """Raises ValueError unless the columns are those of the spaces."""
        require_coherent(self.spaces)
        columns, parts = self.columns, self.spaces.named_parts()
        number = ArraySpec((), "float64")
        action = ArraySpec((len(ActionValues(self.spaces.action)),), "float64")
        needed = {"action": action, "log_prob": number, "reward": number}
        possible = {"choice": action, MASK: ArraySpec((sum(self.spaces.layout.branches),), "bool")}
        possible |= {name: number for name in columns if name.startswith("reward/")}
        possible |= {name: columns[name]._replace(shape=parts[name].shape) for name in parts.keys() & columns}
        in_mask = [math.prod(part.shape) for name, part in parts.items() if name not in columns]
        has_all_parts = not in_mask or columns.get(MASK) == ((sum(in_mask),), "bool")
        if not (has_all_parts and needed.items() <= columns.items() <= (needed | possible).items()):
            raise ValueError("its columns do not fit its spaces")

    def check(self, chunk: Arrays) -> None:
        """Raises ValueError unless the chunk has these columns, and its pieces add up."""
        if chunk.keys() != {*self.columns, *PIECE_COLUMNS, *self.final_columns}:
            raise ValueError(f"recorded episodes have the arrays {sorted(chunk)}")
        lengths, steps = chunk["length"], chunk["reward"].size
        counts = steps, lengths.size, lengths.size - int(np.count_nonzero(chunk["is_open"]))
        for count, columns in zip(counts, (self.columns, PIECE_COLUMNS, self.final_columns), strict=True):
            for name, spec in columns.items():
                if ArraySpec(chunk[name].shape, chunk[name].dtype.name) != spec.batched(count):
                    raise ValueError(f"'{name}' of recorded episodes has the wrong shape or type")
        if not steps or lengths.sum() != steps or not ((lengths > 0) & (lengths <= steps)).all():
            raise ValueError("the lengths of recorded episodes do not add up to their steps")
        if (chunk["start"] < 0).any():
            raise ValueError("a piece of recorded episodes starts before its episode")

    def select(self, chunk: Arrays, kept: Array) -> Arrays:
        """The pieces where `kept` [piece] is true."""
        rows = dict.fromkeys(self.columns, kept.repeat(chunk["length"]))
        rows |= dict.fromkeys(self.final_columns, kept[~chunk["is_open"]])
        return {name: array[rows.get(name, kept)] for name, array in chunk.items()}


def join_pieces(ids: Array, starts: Array, lengths: Array, is_open: Array) -> tuple[Array, Array, Array]:
    """Episodes in the order in which they began. One that has lost a piece is kept as far as that.

    Returns the order of the pieces' steps [step], the lengths [episode], and the last pieces [episode].
    """
    order = ids.argsort(kind="stable")
    is_first = (starts[order] == 0) | (np.diff(ids[order], prepend=-1) != 0)
    first = np.maximum.accumulate(np.arange(len(order)) * is_first)
    before = lengths[order].cumsum() - lengths[order]
    is_misplaced = (starts[order] != before - before[first]) | ~(is_first | np.roll(is_open[order], 1))
    misplaced = is_misplaced.cumsum()
    follows = misplaced == (misplaced - is_misplaced)[first]
    order = order[follows][order[first[follows]].argsort(kind="stable")]
    sizes, offsets = lengths[order], (lengths.cumsum() - lengths)[order]
    steps = np.arange(sizes.sum()) + (offsets - (sizes.cumsum() - sizes)).repeat(sizes)
    last = order[np.roll(starts[order] == 0, -1)]
    return steps, starts[last] + lengths[last], last


def fingerprints(chunks: Iterable[Arrays]) -> Iterator[tuple[int, tuple[int, int]]]:
    """The id and the fingerprint of each episode that ends.

    Two episodes with the same seed, actions, probabilities and rewards count as duplicates.
    """
    so_far: dict[int, int] = {}  # the checksums of open episodes
    for chunk in chunks:
        steps = np.column_stack([chunk["action"], chunk["log_prob"], chunk["reward"]])
        fields = (chunk[name].tolist() for name in ("id", "start", "seed", "is_open"))
        pieces = np.split(steps, chunk["length"].cumsum()[:-1])
        for piece, number, start, seed, is_open in zip(pieces, *fields, strict=True):
            so_far[number] = zlib.crc32(piece.tobytes(), so_far.get(number, 0) if start else 0)
            if not is_open:
                yield number, (seed, so_far.pop(number))


class Origin(BaseModel):
    """The environment of a recording. Estimates from the episodes of two environments would be wrong."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    env: str
    env_args: dict[str, JsonValue]
    wrappers: tuple[JsonValue, ...] = ()
    code_digest: str  # of the environment and its wrappers alone

    def difference(self, other: "Origin") -> str:
        """Completes "This file holds episodes ...". Empty if both are the same environment."""
        names = self.env, other.env
        # A class that has moved from a script to a module can only be recognized by its own name.
        has_moved = self.env.startswith(SCRIPT_PREFIX) != other.env.startswith(SCRIPT_PREFIX)
        if len({name.rpartition(":")[2] if has_moved else name for name in names}) > 1:
            return f"of {self.env!r:.200}, not of {other.env!r:.200}"
        if self.env_args != other.env_args:
            return f"with the env_args {self.env_args!s:.200}, not {other.env_args!s:.200}"
        if self.wrappers != other.wrappers:
            return f"with the wrappers {[*self.wrappers]!s:.200}, not {[*other.wrappers]!s:.200}"
        if self.code_digest != other.code_digest and not has_moved:
            return f"of {self.env!r:.200} from before its code was changed"
        return ""
