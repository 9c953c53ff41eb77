"""Simulators that step many environments in C++: `envpool:Id` and `atari:Game`.

To add one, wrap it in a `NativeSimulator` and give it a prefix in `SIMULATORS`.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.core.errors import InputError, suggest
from distrl.core.imports import import_module
from distrl.core.modules import find_module
from distrl.core.signatures import require_matching_arguments

VectorEnv = gym.vector.VectorEnv

_OUR_ARGUMENTS = ("num_envs", "batch_size", "seed", "game", "autoreset_mode", "env_type")
_STICKINESS = {"": 0.0, "v0": 0.25, "v4": 0.0, "v5": 0.25}  # as ale_py registers each version


class NativeSimulator(VectorEnv):
    """Wraps a simulator's vector environment, whose own threads step it between `send` and `recv`."""

    _envs: Any

    def send(self, actions: Any) -> None:
        self._envs.send(actions)

    def recv(self) -> tuple[Any, Any, Any, Any, Any]:
        observations, reward, terminated, truncated, info = self._envs.recv()
        return observations, reward, terminated, truncated, _without_ids(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        self.send(actions)
        return self.recv()

    def close_extras(self, **kwargs: Any) -> None:
        self._envs = None


MakeSimulator = Callable[[int, Mapping[str, Any]], NativeSimulator]  # from a number of copies and `env_args`


def find_simulator(name: str, arguments: Mapping[str, Any]) -> MakeSimulator | None:
    """Returns None if the name has no simulator's prefix."""
    prefix, _, task = name.partition(":")
    # EnvPool's prefix is the name of its package, but `atari` may be a module of the user's.
    if prefix not in SIMULATORS or (prefix == "atari" and (own := find_module(prefix)) and own.origin):
        return None
    found = SIMULATORS[prefix](name, task)
    if taken := [key for key in _OUR_ARGUMENTS if key in arguments]:
        raise InputError(f"env_args.{taken[0]} is set by distrl for '{name}'. Remove it.")
    return found


def _atari(name: str, game: str) -> MakeSimulator:
    """The Arcade Learning Environment preprocesses frames. Views stack them, and connectors clip rewards."""
    ale = import_module("ale_py", "env", name)
    roms = {rom.replace("_", ""): rom for rom in ale.roms.get_all_rom_ids()}
    wanted = re.sub(r"^ale/|(noframeskip)?-v\d+$|_", "", game.lower())
    if wanted not in roms:
        titles = (rom.title().replace("_", "") for rom in roms.values())
        raise InputError(f"env '{name}': there is no such Atari game.{suggest(game, titles)}")
    version = game.lower().partition("-")[2]
    if version not in _STICKINESS:
        raise InputError(f"env '{name}': Atari games have the versions v0, v4 and v5. Name one, or none.")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    defaults = {"game": roms[wanted], "stack_num": 1, "reward_clipping": False}
    defaults["repeat_action_probability"] = _STICKINESS[version]

    def make(count: int, arguments: Mapping[str, Any]) -> NativeSimulator:
        complete = {**defaults, **arguments, "num_envs": count}
        require_matching_arguments(ale.AtariVectorEnv, complete, f"env_args do not fit '{name}'")
        return _Atari(ale.AtariVectorEnv(**complete))

    return make


class _Atari(NativeSimulator):
    """Wraps `ale_py.AtariVectorEnv`, and drops the stack's axis if it holds one frame."""

    def __init__(self, envs: Any) -> None:
        self._envs, shape = envs, envs.single_observation_space.shape
        is_stack = shape[0] > 1
        self._frames = np.s_[:] if is_stack else np.s_[:, 0]
        self.single_observation_space = gym.spaces.Box(0, 255, shape if is_stack else shape[1:], np.uint8)
        self.single_action_space, self.metadata = envs.single_action_space, envs.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        frames, info = self._envs.reset(seed=seed)
        return frames[self._frames], _without_ids(info)

    def recv(self) -> tuple[Any, Any, Any, Any, Any]:
        frames, reward, terminated, truncated, info = super().recv()
        return frames[self._frames], reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self._envs.close()
        self._envs = None


def _without_ids(info: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the simulator's own bookkeeping from an info."""
    return {key: value for key, value in info.items() if key not in ("env_id", "players")}


def _envpool(name: str, task: str) -> MakeSimulator:
    envpool = import_module("envpool", "env", name)
    if task not in (known := envpool.list_all_envs()):
        raise InputError(f"env '{name}': EnvPool has no such task.{suggest(task, known)}")
    keys = envpool.make_spec(task).config._fields

    def make(count: int, arguments: Mapping[str, Any]) -> NativeSimulator:
        if unknown := [key for key in arguments if key not in keys]:
            raise InputError(
                f"env_args.{unknown[0]} is not an option of '{name}'.{suggest(unknown[0], keys)}"
            )
        options = {**arguments, "num_envs": count}
        if options.get("max_episode_steps") == -1:  # Gymnasium's word for no limit
            options["max_episode_steps"] = 2**31 - 1
        return _EnvPool(lambda seed: envpool.make(task, "gymnasium", seed=seed, **options))

    return make


class _EnvPool(NativeSimulator):
    """EnvPool takes its seed when it is made, so a seeded reset makes it again."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self._envs = make(0)
        if self._envs.config["max_num_players"] > 1:
            raise InputError("EnvPool's tasks with several players are not supported. Use PettingZoo's.")
        with warnings.catch_warnings(action="ignore"):  # its bounds are float64 in float32 spaces
            self.single_observation_space = self._envs.observation_space
            self.single_action_space = self._envs.action_space
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if seed is not None:
            self._envs = self._make(seed % 2**31)
        observations, info = self._envs.reset()
        return observations, info


# For each prefix of `env`, the function that looks a task up, given the whole name and the rest of it.
SIMULATORS: dict[str, Callable[[str, str], MakeSimulator]] = {"atari": _atari, "envpool": _envpool}


class SingleFromVector(gym.Env[Any, Any]):
    """A vector of one as a plain environment, so that `eval` sees the same preprocessing as training."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, info = self._envs.reset(seed=None if seed is None else seed % 2**31)
        return _first(observations), _first(info)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        batch: Any = gym.vector.utils.create_empty_array(self.action_space, 1)
        actions = gym.vector.utils.concatenate(self.action_space, [action], batch)
        return tuple(map(_first, self._envs.step(actions)))

    def close(self) -> None:
        self._envs.close()


def _first(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _first(value) for key, value in batch.items()}
    return tuple(map(_first, batch)) if isinstance(batch, tuple) else batch[0]
