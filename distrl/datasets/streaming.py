"""Gives a dataset's episodes one at a time, in the environment's own terms, for `distrl.read_episodes`."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.parameters import section
from distrl.core.spaces import Actions, DiscreteActions, NestedActions, Spaces
from distrl.core.specs import MASK, Array, Arrays, take
from distrl.datasets.chunks import NO_SEED, ChunkSpec
from distrl.datasets.episodes import Episodes
from distrl.datasets.opening import column_names, find_recording, open_dataset, reading_errors
from distrl.datasets.recording import observations_of, open_recording


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of a dataset, as NumPy arrays. Row `t` of each belongs to step `t`.

    Observations and actions are nested like their spaces: a `Dict` gives a dict of arrays, and a `Tuple` a
    tuple. A table has no spaces, so each of its two is one array `[step, value]`.

    Attributes:
        observations: `[step, ...]`, what each action was chosen from, before any connector.
        actions: `[step, ...]`, what the environment was given, in its own units and within its bounds.
        rewards: `[step]`, the environment's own.
        terminated: Whether the last step reached a terminal state.
        truncated: Whether a time limit ended it instead. If both are false, the log stops within the episode.
        final_observation: What the last step led to. It is `None` unless the episode ended in a recording.
        log_probs: `[step]`, of each action under the policy that acted, or `None` if they are not known.
        unclipped_actions: Like `actions`, as they were sampled. `log_probs` are the densities of these.
        action_masks: `[step, choice]`, the legal choices, or `None`.
        signals: Further rewards `[step]`, by their key in the info.
        seed: The seed of the episode's `reset`, if `distrl eval` recorded it. Otherwise `None`.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: bool
    truncated: bool
    final_observation: Any
    log_probs: Array | None
    unclipped_actions: Any
    action_masks: Array | None
    signals: dict[str, Array]
    seed: int | None

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        ending = "terminated" if self.terminated else "truncated" if self.truncated else "unfinished"
        return f"<Episode of {len(self)} steps, return {self.rewards.sum():.6g}, {ending}>"


def read_episodes(dataset: object, columns: object) -> Iterator[Episode]:
    """A wrong name is refused at once, and not at the first episode."""
    if not isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset is {dataset!r:.80}, but should be a path, or a Minari dataset's id.")
    name, names = os.fsdecode(dataset), column_names({} if columns is None else columns)
    if not names and (path := find_recording(name)):
        return _stream(path)
    return _split(open_dataset(name, names, False, lambda share: None))


def recorded_episodes(spec: ChunkSpec, chunks: Iterator[Arrays]) -> Iterator[Episode]:
    """In the order in which they end, so only those in progress are held. The unfinished ones come last.

    An episode that has lost a piece is kept as far as that, as by `join_pieces`.
    """
    builder, running = _EpisodeBuilder(spec.spaces, bool(spec.action_connectors)), dict[int, _Pieces]()

    def joined(pieces: _Pieces, final: Arrays | None = None, terminated: bool = False) -> Episode:
        steps = {name: np.concatenate([one[name] for one in pieces.steps]) for name in spec.columns}
        if final is not None:  # a recording has no mask for the last observation
            legal = {MASK: np.ones_like(steps[MASK][:1])} if MASK in steps else {}
            final = {name: rows[0] for name, rows in observations_of(final | legal, spec).items()}
        steps |= observations_of(steps, spec)
        return builder.episode(steps, terminated, final is not None and not terminated, final, pieces.seed)

    for chunk in chunks:
        ends, finals = chunk["length"].cumsum(), (~chunk["is_open"]).cumsum()
        fields = (chunk[name].tolist() for name in ("id", "start", "length", "seed", "is_open", "terminated"))
        for end, ended, number, start, length, seed, is_open, terminated in zip(
            ends, finals, *fields, strict=True
        ):
            if number in running and start != running[number].length:
                yield joined(running.pop(number))
            if not start:
                running[number] = _Pieces(None if seed == NO_SEED else seed)
            if pieces := running.get(number):
                # Copies, or a few steps would keep their whole chunk in memory.
                pieces.steps.append({name: chunk[name][end - length : end].copy() for name in spec.columns})
                pieces.length += length
                if not is_open:
                    last = slice(ended - 1, ended)
                    final = {
                        one.removeprefix("final_"): chunk[one][last].copy() for one in spec.final_columns
                    }
                    yield joined(running.pop(number), final, terminated)
    for number in list(running):
        yield joined(running.pop(number))


def from_paths(leaves: Mapping[tuple[str | int, ...], Any]) -> Any:
    """Leaves by their paths, as dicts and tuples. The keys 0, 1 and so on make a tuple."""
    if () in leaves:
        return leaves[()]
    parts = {
        key: from_paths({path[1:]: leaf for path, leaf in leaves.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in leaves)
    }
    return tuple(parts.values()) if list(parts) == list(range(len(parts))) else parts


@dataclass
class _Pieces:
    """What has been read of one episode."""

    seed: int | None
    steps: list[Arrays] = field(default_factory=list)
    length: int = 0


class _EpisodeBuilder:
    def __init__(self, spaces: Spaces | None, has_action_connectors: bool) -> None:
        """Behind a user's action connectors, an action is stored as sent, and has no probability."""
        self._spaces, self._has_action_connectors = spaces, has_action_connectors
        self._values = ActionValues(spaces.action) if spaces and not has_action_connectors else None
        self._paths = (
            {name: one.path for name, one in spaces.named_parts().items()} if spaces else {"obs": ()}
        )

    def episode(
        self,
        steps: Arrays,
        terminated: bool,
        truncated: bool,
        final: Arrays | None = None,
        seed: int | None = None,
    ) -> Episode:
        """`steps` has the columns of a recording."""
        action, log_probs = steps["action"], steps.get("log_prob")
        is_known = log_probs is not None and not (self._has_action_connectors or np.isnan(log_probs).any())
        return Episode(
            observations=self._observation(steps),
            actions=self._action(self._values.clipped(action) if self._values else action),
            rewards=steps["reward"],
            terminated=terminated,
            truncated=truncated,
            final_observation=None if final is None else self._observation(final),
            log_probs=log_probs if is_known else None,
            unclipped_actions=self._action(action),
            action_masks=steps.get(MASK),
            signals=section("reward", steps),
            seed=seed,
        )

    def _observation(self, columns: Arrays) -> Any:
        """A mask within it is int8, as Gymnasium's spaces take one."""
        leaves = {path: columns[name] for name, path in self._paths.items()}
        return from_paths(
            {at: one.astype(np.int8) if one.dtype == bool else one for at, one in leaves.items()}
        )

    def _action(self, values: Array) -> Any:
        return _unflattened(self._spaces.action, values, 0)[0] if self._spaces else values


def _unflattened(space: Actions, values: Array, start: int) -> tuple[Any, int]:
    """The action that begins at column `start` of values [step, value], and the column after it."""
    if isinstance(space, NestedActions):
        parts = []
        for inner in space.parts:
            part, start = _unflattened(inner, values, start)
            parts.append(part)
        return tuple(parts) if space.keys is None else dict(zip(space.keys, parts, strict=True)), start
    shape, dtype = ((), "int64") if isinstance(space, DiscreteActions) else (space.shape, space.dtype)
    end = start + math.prod(shape)
    return values[:, start:end].astype(dtype).reshape(len(values), *shape), end


def _stream(path: Path) -> Iterator[Episode]:
    with reading_errors(path), open_recording(path) as recording:
        yield from recorded_episodes(recording.spec, recording.chunks)


def _split(episodes: Episodes) -> Iterator[Episode]:
    builder = _EpisodeBuilder(episodes.spaces, False)
    optional = {"log_prob": episodes.log_prob, MASK: episodes.mask}
    columns = episodes.obs | {"action": episodes.action, "reward": episodes.reward}
    columns |= {name: values for name, values in optional.items() if values is not None}
    is_truncated = episodes.is_cut & ~np.asarray(episodes.is_open)
    for index, start in enumerate(episodes.starts):
        steps = take(columns, slice(start, start + episodes.lengths[index]))
        yield builder.episode(steps, not episodes.is_cut[index], bool(is_truncated[index]))
