"""The unit of data: consecutive steps from a batch of environments."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrl.core.arrays import concatenate, is_tensor, take_rows
from distrl.core.errors import ProtocolError
from distrl.core.specs import Array, Arrays, ArraySpec

if TYPE_CHECKING:
    from torch import Tensor

FLAG = ArraySpec((), "bool")
OUTCOMES = ("reward", "terminated", "truncated", "valid")
UNKNOWN_SUCCESS = -1.0  # the info of the episode's last step did not say

_LONGEST_EPISODE, _LARGEST_RETURN = 2**48, 1e100  # sums and multiples of these still fit their types

_ShapeAndType = tuple[tuple[int, ...], np.dtype[Any]]


class Upload(NamedTuple):
    """Arrays on their way to a device."""

    arrays: Mapping[str, Array]
    tensors: Callable[[], "dict[str, Tensor]"]  # later work on the device waits for the copy


@dataclass(frozen=True)
class Fragment:
    """Named arrays, and the policy version that made them. `env` counts each agent of each environment.

    obs, obs/*  [time + 1, env, ...]  not normalised; the last row is what the next fragment starts from
    action      [time, env, ...]      as the policy chose it, before clipping
    reward      [time, env]           raw; `reward/NAME` is a further signal from the environment's info
    terminated  [time, env]
    truncated   [time, env]
    valid       [time, env]           false where a call was spent on a reset, or an agent was absent
    final_obs, final_obs/*  [episode, ...]  the true last observation of each episode that ends here, in
                                      the order of `np.nonzero(done)`
    episode_return, episode_length    [episode], in the same order; the length is 0 for a partial episode
    episode_success  [episode]        from 0 to 1, or `UNKNOWN_SUCCESS`

    An algorithm adds its own [time, env, ...] columns. Views that reach outside the fragment also need:

    past/COLUMN   [rows, env, ...]    the steps just before it
    ahead/COLUMN  [rows, env, ...]    the steps just after it; of an observation, what each of them led to
    past/continues, ahead/continues   whether the episode went on after each of those steps

    With several policies, `policies` has a fragment for each that is trained, and `arrays` has only their
    `OUTCOMES`, side by side. `tallies` are about whole episodes, and have a row for each merged fragment:

    returns  [1, policy, 2]           the sum of each policy's episode returns, and their number
    matches  [1, opponent, 3]         a past version, the points won against it, and the number of games

    From an actor in the learner's process, all but the rewards, flags and episode sums are tensors.
    """

    version: int
    arrays: Arrays
    source: int = 0  # the learner's number for the actor; one actor's fragments are consecutive
    upload: Upload | None = field(default=None, compare=False)  # started during the previous update
    policies: Mapping[str, "Fragment"] = field(default_factory=dict)
    tallies: Arrays = field(default_factory=dict)

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    @property
    def done(self) -> Array:
        ended: Array = self["terminated"] | self["truncated"]
        return ended

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self["valid"]))

    def with_rewards(self, rewards: Arrays) -> "Fragment":
        """Return a copy with these reward columns to train on. `raw_column` still gives the original ones."""
        raw = {f"raw/{name}": self[name] for name in rewards if name in self.arrays}
        return replace(self, arrays=self.arrays | raw | rewards)

    def raw_column(self, name: str) -> Array:
        """A column as the actor saw it, before any connector changed its rewards."""
        return self.arrays.get(f"raw/{name}", self[name])

    def following(self, name: str) -> Array:
        """The observation that each step led to, [time, env, ...]."""
        following = self[name][1:].copy()
        following[self.done] = self[f"final_{name}"]
        return following


@dataclass(frozen=True)
class FragmentSpec:
    """The shapes that every fragment of a run has. A column describes one step of one environment."""

    length: int
    envs: int
    observations: Mapping[str, ArraySpec]
    columns: Mapping[str, ArraySpec]
    past: Mapping[str, int] = field(default_factory=dict)  # column: rows
    ahead: Mapping[str, int] = field(default_factory=dict)
    policies: Mapping[str, "FragmentSpec"] = field(default_factory=dict)
    tallies: Mapping[str, ArraySpec] = field(default_factory=dict)

    def step_arrays(self) -> dict[str, ArraySpec]:
        known = {**self.observations, **self.columns, "continues": FLAG}
        return {
            **{name: spec.batched(self.length + 1, self.envs) for name, spec in self.observations.items()},
            **{name: spec.batched(self.length, self.envs) for name, spec in self.columns.items()},
            **{f"past/{name}": known[name].batched(rows, self.envs) for name, rows in self.past.items()},
            **{f"ahead/{name}": known[name].batched(rows, self.envs) for name, rows in self.ahead.items()},
        }

    def arrays(self, episodes: int) -> dict[str, ArraySpec]:
        return {
            **self.step_arrays(),
            **{f"final_{name}": spec.batched(episodes) for name, spec in self.observations.items()},
            "episode_return": ArraySpec((episodes,), "float64"),
            "episode_length": ArraySpec((episodes,), "int64"),
            "episode_success": ArraySpec((episodes,), "float32"),
        }

    def largest_arrays(self) -> list[ArraySpec]:
        """All the arrays of a fragment in which every step ends an episode."""
        inner = [array for one in self.policies.values() for array in one.largest_arrays()]
        return [*self.arrays(self.length * self.envs).values(), *self.tallies.values(), *inner]

    def check(self, fragment: Fragment, has_finite_observations: bool = False) -> None:
        """Refuse a fragment that the learner could not train on."""
        if self.tallies or fragment.tallies or fragment.policies:
            self._check_policies(fragment, has_finite_observations)
        arrays, (steps, episodes, floats) = fragment.arrays, self._expected
        if arrays.keys() != (names := steps.keys() | episodes.keys()):
            raise ProtocolError(f"a fragment has the arrays {sorted(arrays)}, not {sorted(names)}")
        _check_shapes(arrays, steps)
        if ended := int(np.count_nonzero(fragment.done)):
            episodes = {name: ((ended, *shape[1:]), dtype) for name, (shape, dtype) in episodes.items()}
        _check_shapes(arrays, episodes)
        for name in floats:
            is_known = has_finite_observations and name in self.observations
            if not is_known and arrays[name].size and not _is_finite(arrays[name]):
                raise ProtocolError(f"a fragment's '{name}' holds NaN or infinity")
        if ended and not (
            arrays["episode_length"].view(np.uint64).max() < _LONGEST_EPISODE  # a negative one is huge here
            and np.abs(arrays["episode_return"]).max() < _LARGEST_RETURN
            and arrays["episode_success"].max() <= 1
        ):
            raise ProtocolError("the length, return or success of a fragment's episode is out of range")

    def _check_policies(self, fragment: Fragment, has_finite_observations: bool) -> None:
        found, expected = ([*sorted(one.policies), *sorted(one.tallies)] for one in (fragment, self))
        if found != expected:
            raise ProtocolError(f"a fragment has the policies and tallies {found}, not {expected}")
        for name, spec in self.policies.items():
            spec.check(fragment.policies[name], has_finite_observations)
        shapes = {name: (spec.shape, np.dtype(spec.dtype)) for name, spec in self.tallies.items()}
        _check_shapes(fragment.tallies, shapes)
        for name, rows in fragment.tallies.items():
            counts = rows[..., -1]
            is_score = name != "matches" or ((rows[..., 1] >= 0) & (rows[..., 1] <= counts)).all()
            if not (
                np.abs(rows).max() < _LARGEST_RETURN and ((counts == 0) | (counts >= 1)).all() and is_score
            ):
                raise ProtocolError(f"a fragment's tally of {name} is out of range")

    @functools.cached_property
    def _expected(self) -> tuple[dict[str, _ShapeAndType], dict[str, _ShapeAndType], list[str]]:
        """The per-step arrays, the per-episode arrays if no episode ends, and the names of all floats."""
        expected = {name: (spec.shape, np.dtype(spec.dtype)) for name, spec in self.arrays(0).items()}
        floats = [name for name, (_, dtype) in expected.items() if dtype.kind == "f"]
        steps = {name: expected.pop(name) for name in self.step_arrays()}
        return steps, expected, floats


def _check_shapes(arrays: Arrays, expected: Mapping[str, _ShapeAndType]) -> None:
    for name, wanted in expected.items():
        if ((array := arrays[name]).shape, array.dtype) != wanted:
            raise ProtocolError(
                f"a fragment's '{name}' is {array.dtype}{list(array.shape)}, not {wanted[1]}{list(wanted[0])}"
            )


def _is_finite(array: Array) -> bool:
    """A sum of squares is the fastest single pass, but it may overflow on finite values."""
    return (array.itemsize == 4 and math.isfinite(np.vdot(array, array))) or bool(np.isfinite(array).all())


def merge(fragments: Sequence[Fragment], empty: Callable[..., Array] = np.empty) -> Fragment:
    """Join fragments of one length along the `env` axis. The result has the oldest version.

    `empty(shape, dtype)` allocates the per-step arrays.
    """
    if len(fragments) == 1:
        return fragments[0]
    end_times = np.concatenate([np.nonzero(fragment.done)[0] for fragment in fragments])
    episode_order = np.argsort(end_times, kind="stable")
    envs, arrays = sum(fragment["valid"].shape[1] for fragment in fragments), {}
    for name, first in fragments[0].arrays.items():
        parts = [fragment.arrays[name] for fragment in fragments]
        if name.startswith(("final_", "episode_")):
            arrays[name] = take_rows(concatenate(parts), episode_order)
        elif is_tensor(first):
            arrays[name] = concatenate(parts, 1)
        else:
            arrays[name] = np.concatenate(parts, 1, empty((len(first), envs, *first.shape[2:]), first.dtype))
    policies = {
        name: merge([one.policies[name] for one in fragments], empty) for name in fragments[0].policies
    }
    tallies = {
        name: np.concatenate([one.tallies[name] for one in fragments]) for name in fragments[0].tallies
    }
    return Fragment(min(one.version for one in fragments), arrays, policies=policies, tallies=tallies)


def of_policies(policies: Mapping[str, Fragment]) -> Fragment:
    """One fragment that holds those of several policies."""
    outcomes = [
        replace(
            one, arrays={n: a for n, a in one.arrays.items() if n in OUTCOMES or n.startswith("episode_")}
        )
        for one in policies.values()
    ]
    return replace(merge(outcomes), policies=policies)
