"""Converts Gymnasium's spaces to the `Spaces` that a run stores."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.core.errors import InputError, suggest
from distrl.core.spaces import (
    Actions,
    BoxActions,
    DiscreteActions,
    MultiDiscreteActions,
    NestedActions,
    ObservationPart,
    Spaces,
)
from distrl.envs.games.game import Game
from distrl.envs.wrappers import is_turn_based

MAX_AGENTS = 4096
_MAX_CHOICES = 4096  # for one value in a Box of whole numbers
_LARGEST_PEAK = 65535  # a wider bound says nothing about the scale of an image
_OBSERVED = (gym.spaces.Box, gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)

KeyPath = tuple[str | int, ...]


def describe(
    observation_space: gym.Space[Any], action_space: gym.Space[Any], *, keys: Sequence[str] = ()
) -> Spaces:
    """With `keys`, which are a config's `observation_keys`, the rest of the observation is left out."""
    parts = tuple(_part(space, path) for path, space in _chosen(observation_space, keys).items())
    spaces = Spaces(observation=parts, action=describe_actions(action_space))
    if not any(part.column.size for part in spaces.observation):
        raise InputError("The environment's observation space is empty. Give it at least one value.")
    if not spaces.layout.size:
        raise InputError("The environment's action space is empty. Give it at least one value.")
    return spaces


def describe_vector(envs: Any, keys: Sequence[str] = ()) -> Spaces:
    """Returns the spaces of one environment of a vector or a batched simulator."""
    return describe(envs.single_observation_space, envs.single_action_space, keys=keys)


def describe_env(env: Any, keys: Sequence[str] = ()) -> Spaces:
    """Returns the spaces of a Gymnasium environment, or of a PettingZoo one."""
    if isinstance(env, gym.Env):
        spaces, core = describe(env.observation_space, env.action_space, keys=keys), env.unwrapped
        game = {"is_game": True, "symmetries": core.symmetries} if isinstance(core, Game) else {}
        return spaces.model_copy(update=game)
    agents = list(getattr(env, "possible_agents", ()))
    names = tuple(map(str, agents))
    if not 0 < len(set(names)) == len(names) <= MAX_AGENTS:
        raise InputError(
            f"The environment's `possible_agents` should list every agent that can appear, once each and at "
            f"most {MAX_AGENTS:,}."
        )
    kinds: dict[Spaces, list[str]] = {}
    for name, agent in zip(names, agents, strict=True):
        own = describe(env.observation_space(agent), env.action_space(agent), keys=keys)
        kinds.setdefault(own, []).append(name)
    first, *others = (own.model_copy(update={"agents": tuple(some)}) for own, some in kinds.items())
    turns = is_turn_based(env)
    return first.model_copy(update={"agents": names, "takes_turns": turns, "others": tuple(others)})


def _leaves(space: gym.Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, gym.Space[Any]]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, inner in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from _leaves(inner, (*path, key))
    else:
        yield path, space


def _chosen(space: gym.Space[Any], keys: Sequence[str]) -> dict[KeyPath, gym.Space[Any]]:
    """Returns the leaves that `keys` choose, and refuses one that no network can take."""
    leaves = dict(_leaves(space))
    named = {path: ObservationPart(path=path, shape=()) for path in leaves}
    known = list(dict.fromkeys(key for part in named.values() for key in part.keys))
    if unknown := [key for key in keys if key not in known]:
        found = f"Its keys are: {', '.join(known)}." if known else "It is not a Dict, so remove the key."
        raise InputError(
            f"observation_keys or critic_keys names '{unknown[0]}', which the observation does not have."
            f"{suggest(unknown[0], known)} {found}"
        )
    chosen = {path: one for path, one in leaves.items() if not keys or {*keys} & {*named[path].keys}}
    refused = [path for path, one in chosen.items() if not isinstance(one, _OBSERVED)]
    if not refused:
        return chosen
    unusable = {
        key for path, one in leaves.items() if not isinstance(one, _OBSERVED) for key in named[path].keys
    }
    usable = (next((key for key in named[path].keys if key not in unusable), None) for path in chosen)
    fix = "A wrapper can convert it; list that in `wrappers`."
    if rest := ",".join(dict.fromkeys(filter(None, usable))):
        setting = shlex.quote(f"observation_keys=[{rest}]")
        fix = f"To train without it, set {setting}. To convert it, list a wrapper in `wrappers`."
    raise InputError(
        f"The space of {named[refused[0]].name} is {type(chosen[refused[0]]).__name__}. Use Box, Discrete, "
        f"MultiDiscrete or MultiBinary, alone or nested in Dict and Tuple. {fix}"
    )


def _part(space: Any, path: KeyPath) -> ObservationPart:
    if isinstance(space, gym.spaces.Box) and len(space.shape) > 1:
        bound = float(np.abs(np.array([space.low, space.high], np.float64)).max(initial=0))
        peak, is_bytes = bound if 0 < bound <= _LARGEST_PEAK else 0.0, space.dtype in (np.uint8, np.bool_)
        return ObservationPart(path=path, shape=space.shape, peak=peak, is_bytes=is_bytes)
    if isinstance(space, gym.spaces.Discrete):
        return ObservationPart(path=path, shape=(), choices=(int(space.n),), starts=(int(space.start),))
    if isinstance(space, gym.spaces.MultiDiscrete):
        choices, starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        return ObservationPart(path=path, shape=space.shape, choices=choices, starts=starts)
    return ObservationPart(path=path, shape=space.shape)


def describe_actions(space: gym.Space[Any], name: str = "action") -> Actions:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) and len(space.spaces):
        keys = tuple(space.keys()) if isinstance(space, gym.spaces.Dict) else None
        inner: Any = space
        parts = (describe_actions(inner[key], f"{name}[{key!r}]") for key in keys or range(len(space)))
        return NestedActions(keys=keys, parts=tuple(parts))
    if isinstance(space, gym.spaces.Discrete):
        return DiscreteActions(size=int(space.n), start=int(space.start))
    if isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        choices = getattr(space, "nvec", np.full(space.shape, 2)).ravel().tolist()
        starts = getattr(space, "start", np.zeros(space.shape, int)).ravel().tolist()
        return MultiDiscreteActions(shape=space.shape, dtype=str(space.dtype), choices=choices, starts=starts)
    if isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = ([float(x) if np.isfinite(x) else None for x in b.flat] for b in (space.low, space.high))
        return BoxActions(shape=space.shape, dtype=str(space.dtype), low=tuple(low), high=tuple(high))
    if isinstance(space, gym.spaces.Box):
        starts = list(map(int, space.low.flat))
        choices = [int(high) - low + 1 for low, high in zip(starts, space.high.flat, strict=True)]
        if max(choices, default=0) > _MAX_CHOICES or max(map(abs, starts), default=0) >= 2**62:
            raise InputError(
                f"The space of the {name} is {space}. Each whole number in it is a choice of its own, and a "
                f"value may have {_MAX_CHOICES:,}. Narrow its bounds, or take floats and round them."
            )
        return MultiDiscreteActions(shape=space.shape, dtype=str(space.dtype), choices=choices, starts=starts)
    raise InputError(
        f"The space of the {name} is {space}. Use Discrete, MultiDiscrete, MultiBinary or Box, "
        "alone or nested in Dict and Tuple; a gymnasium.ActionWrapper can translate from those."
    )
