"""Turns a config's `env`, `env_args` and `wrappers` into environments."""

import copy
import ctypes
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from distrl.core.arguments import as_plain_json, encoded
from distrl.core.entries import Entry
from distrl.core.errors import InputError, blame_environment, suggest
from distrl.core.imports import import_module
from distrl.core.modules import find_callable
from distrl.core.signatures import named_parameters, require_matching_arguments, unquoted_numbers
from distrl.envs.batched import BatchedSimulator, close_simulator, is_batched, is_batched_class
from distrl.envs.inspection import require_no_normalizer
from distrl.envs.script_envs import SPEC, EnvKeys, find_pickled_env, find_spec, spec_from_fields
from distrl.envs.simulators import SingleFromVector, VectorEnv, find_simulator
from distrl.envs.trust import import_env
from distrl.envs.wrappers import WrapperCall, apply_wrappers, has_agents

_OPENSPIEL = "openspiel:"
_TIME_LIMIT = "max_episode_steps"  # an argument of `gymnasium.make`, not of the environment
_NO_LIMIT = -1
_INDEX = "env_index"
NUM_ENVS, _DEVICE = "num_envs", "device"
_NO_DEFAULT = inspect.Parameter.empty

_evaluation_index = ContextVar("evaluation_index", default=-1)
_prepare: ContextVar[Callable[[Any], None]] = ContextVar("prepare_env", default=lambda env: None)


@contextmanager
def preparing_envs(prepare: Callable[[Any], None]) -> Iterator[None]:
    """Within the block, each single environment or `BatchedSimulator` that is made goes through `prepare`."""
    token = _prepare.set(prepare)
    try:
        yield
    finally:
        _prepare.reset(token)


@contextmanager
def evaluation_index(index: int) -> Iterator[None]:
    """Within the block, this is the `env_index` of copies that are not trained on, as in evaluation."""
    token = _evaluation_index.set(index)
    try:
        yield
    finally:
        _evaluation_index.reset(token)


class EnvSource:
    """Makes the environments that a name stands for, one at a time, as a vector or as a batched simulator."""

    def __init__(self, name: str, arguments: Mapping[str, Any], wrappers: Sequence[Entry] = ()) -> None:
        self.name, self.pickled_env = name, find_pickled_env(name)
        self._env_args = arguments
        self._arguments = {key: value for key, value in arguments.items() if key != SPEC}
        self._latest: Any = None
        self._spare: Any = None  # a single environment that `batched` has made
        with blame_environment(name):
            # Exactly one of `_simulator`, `_spec` and `_callable` is set.
            self._simulator = find_simulator(name, arguments)  # atari:Game, envpool:Id
            found = None if self._simulator else self._find()
        self._spec: Any = found if isinstance(found, EnvSpec) else None
        self._callable = found if callable(found) else None
        self.is_simulator = self._simulator is not None
        self._is_only_vector = bool(self._spec and not self._spec.entry_point)
        self._convert_arguments()
        self._wrapper_entries, self._wrappers = list(wrappers), [WrapperCall(one) for one in wrappers]

    @classmethod
    def of(cls, config: EnvKeys) -> "EnvSource":
        return cls(config.env, config.env_args, config.wrappers)

    def _find(self) -> EnvSpec | Callable[..., Any]:
        """Looks up every other form that `env` can take."""
        name = self.name
        if self.pickled_env:  # from a script or notebook
            return self.pickled_env.content
        if name.startswith(_OPENSPIEL):
            from distrl.envs.games.openspiel import (
                openspiel_maker,  # imports pydantic, which workers do without
            )

            self._arguments = as_plain_json(self._arguments) | {"game": name.removeprefix(_OPENSPIEL)}
            return openspiel_maker(self._arguments)
        if name.startswith("ALE/"):
            import_module("ale_py", "env", name)  # registers the ids
        module_name, _, attribute = name.rpartition(":")  # Id-v0, module:Id-v0, module:callable
        module = import_env(name, self._arguments) if module_name else None
        found = find_callable(module, attribute) or _stored_spec(name, self._env_args) or find_spec(attribute)
        if found is None:
            known = [*gym.registry, *(dir(module) if module else [])]
            raise InputError(
                f"env '{name}' is not a registered Gymnasium id or a callable.{suggest(attribute, known)} "
                "Name your own environment as module:Id-v0 or module:callable, so that actors can import it."
            )
        return found

    def _convert_arguments(self) -> None:
        """Gives the arguments the types that the environment expects, such as 9.81 for "9.81"."""
        if self._simulator or (self._spec and self._spec.namespace == "distrl"):
            self._arguments = as_plain_json(self._arguments)  # these take only plain numbers and lists
        if any(isinstance(value, str) for value in self._env_args.values()) and (receiver := self.receiver()):
            self._arguments |= unquoted_numbers(receiver, self._arguments)
        if not self._callable and (limit := _time_limit(self._arguments.pop(_TIME_LIMIT, None))):
            self._arguments[_TIME_LIMIT] = limit

    def single(self, index: int | None = None) -> Any:
        """Makes a `gymnasium.Env` or a PettingZoo environment. Copies for training have an `index`."""
        if self._simulator:
            env = SingleFromVector(self.vector(1))
        elif index is None and self._spare is not None:
            env, self._spare = self._spare, None
        else:
            env = self._make(self._index_argument(index))
        self._require_usable(env)
        self._require_new(env)
        env = apply_wrappers(env, self._wrappers)
        require_no_normalizer(self.name, env)
        _stop_mujoco_timers()
        _prepare.get()(env)
        return env

    def batched(self, count: int, device: Callable[[], str], needs_single: bool) -> BatchedSimulator | None:
        """Makes a batched simulator, or returns None for anything else. Go through `open_simulator`.

        Only a call shows what a callable returns. A single environment is kept for the next `single`.
        With `needs_single` the callable keeps its defaults, with which it may return a single one.
        """
        if self._has_both_forms:
            return None
        parameters = self.batch_parameters().items()
        wanted = [name for name, default in parameters if not needs_single or default is _NO_DEFAULT]
        ours = {name: count if name == NUM_ENVS else device() for name in wanted}
        env = self._make(self._index_argument(None) | ours)
        with blame_environment(self.name), ExitStack() as on_failure:
            on_failure.callback(close_simulator, env)
            if not is_batched(env):
                if not ours:
                    self._spare = env
                    on_failure.pop_all()
                return None
            on_failure.pop_all()
            env = apply_wrappers(env, self._wrappers)
            on_failure.callback(close_simulator, env)
            require_no_normalizer(self.name, env)
            simulator = BatchedSimulator(env)
            _prepare.get()(simulator)
            on_failure.pop_all()
        _stop_mujoco_timers()
        return simulator

    def close_spare(self) -> None:
        spare, self._spare = self._spare, None
        close_simulator(spare)

    def batch_parameters(self) -> dict[str, Any]:
        """Returns which of `num_envs` and `device` the creator is given, with the default of each.

        A single environment may have a `device` of another kind, such as a serial port.
        """
        creator, given = self.creator() if self.receiver() else (None, {})
        is_known = self._is_only_vector or is_batched_class(creator)
        if not creator or (isinstance(creator, type) and issubclass(creator, gym.Env) and not is_known):
            return {}
        defaults = {name: one.default for name, one in named_parameters(creator).items()}
        wanted = [NUM_ENVS] if NUM_ENVS in defaults or self._is_only_vector else []
        if _DEVICE in defaults and (wanted or is_known or defaults[_DEVICE] is _NO_DEFAULT):
            wanted.append(_DEVICE)
        taken = given | (creator.keywords if isinstance(creator, functools.partial) else {})
        return {name: defaults.get(name, _NO_DEFAULT) for name in wanted if name not in taken}

    @functools.cached_property
    def identity(self) -> str:
        """Is equal for two sources that make the same environments."""
        fingerprint = self.pickled_env.fingerprint if self.pickled_env else ""
        keys = [self.name, fingerprint, encoded(dict(self._env_args)), self._wrapper_entries]
        return json.dumps(keys, sort_keys=True)

    def _make(self, ours: dict[str, Any]) -> Any:
        with blame_environment(self.name):
            make, arguments = self._callable, self._arguments
            if self._is_only_vector:  # `gymnasium.make_vec` would take only a `VectorEnv`
                make, arguments = self.creator()
            make = make or functools.partial(gym.make, self._spec, disable_env_checker=True)
            try:
                return make(**ours, **copy.deepcopy(arguments))  # a constructor may change what it is given
            except gym.error.DependencyNotInstalled as error:
                raise InputError(f"env '{self.name}' needs a package that is missing: {error}") from None
            except TypeError:
                creator, arguments = self.creator()
                if creator is not None:
                    require_matching_arguments(
                        creator, arguments | ours, f"env_args do not fit '{self.name}'"
                    )
                raise

    def vector(self, count: int, threads: int = 1) -> VectorEnv:
        """Makes the vector form, which has no `wrappers`: see `has_vector_form`.

        A simulator gets `threads` threads, unless `env_args` sets their number.
        """
        with blame_environment(self.name):
            if self._simulator:
                return self._simulator(count, {"num_threads": threads, **self._arguments})
            arguments = copy.deepcopy(self._arguments)
            return gym.make_vec(self._spec, count, "vector_entry_point", **arguments)

    @property
    def has_vector_form(self) -> bool:
        """Whether a vector form can stand in for the single one. It cannot take the same `wrappers`."""
        return self._has_both_forms and not self._wrappers

    @property
    def _has_both_forms(self) -> bool:
        is_unlimited = self._arguments.get(_TIME_LIMIT) == _NO_LIMIT  # only `gymnasium.make` understands that
        has_both = bool(self._spec and self._spec.entry_point and self._spec.vector_entry_point)
        return self.is_simulator or (has_both and not is_unlimited)

    def takes(self, argument: str) -> bool:
        creator, _ = self.creator()
        parameters = inspect.signature(creator).parameters.values() if creator else ()
        return any(one.name == argument or one.kind is one.VAR_KEYWORD for one in parameters)

    def with_arguments(self, **arguments: Any) -> "EnvSource":
        return EnvSource(self.name, {**self._env_args, **arguments}, self._wrapper_entries)

    def creator(self) -> tuple[Any, dict[str, Any]]:
        """Returns the class or function that makes an environment, and the arguments that it gets."""
        if not self._spec:
            return self._callable, dict(self._arguments)
        arguments = {**self._spec.kwargs, **self._arguments}
        limit = arguments.pop(_TIME_LIMIT, self._spec.max_episode_steps)
        if self._is_only_vector:
            return self.vector_creator(), arguments | ({_TIME_LIMIT: limit} if (limit or 0) > 0 else {})
        return _load_entry_point(self._spec.entry_point), arguments

    def receiver(self) -> Any:
        """Returns the class or function that gets `env_args`, or None if it cannot be loaded."""
        # A package that is missing is named when the environment is made.
        with blame_environment(self.name), suppress(gym.error.DependencyNotInstalled):
            return self.creator()[0]
        return None

    def vector_creator(self) -> Any:
        return _load_entry_point(self._spec and self._spec.vector_entry_point)

    def _index_argument(self, index: int | None) -> dict[str, Any]:
        """Returns `env_index` for a constructor that names it, unless `env_args` sets it."""
        creator, given = self.creator()
        with suppress(ValueError):  # a function in C may have no signature
            if creator and _INDEX not in given and _INDEX in inspect.signature(creator).parameters:
                return {_INDEX: _evaluation_index.get() if index is None else index}
        return {}

    def _require_usable(self, env: Any) -> None:
        if has_agents(env):
            return
        if is_batched(env):
            close_simulator(env)
            raise InputError(
                f"env '{self.name}' is a batched simulator, and this needs a single environment."
            )
        if not isinstance(env, gym.Env):
            raise InputError(
                f"env '{self.name}' returned {type(env).__name__}, not a gymnasium.Env, a "
                "PettingZoo environment or a batched simulator, such as a gymnasium.vector.VectorEnv."
            )
        for space in ("observation_space", "action_space"):
            if getattr(env, space, None) is None:
                raise InputError(f"env '{self.name}' has no {space}. Set it in the constructor.")

    def _require_new(self, env: Any) -> None:
        if (inner := getattr(env, "unwrapped", env)) is self._latest:
            raise InputError(
                f"env '{self.name}' returns the same environment each time, but an actor steps several. "
                "Create it inside the callable."
            )
        self._latest = inner


def _load_entry_point(entry: Any) -> Any:
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _stored_spec(name: str, arguments: Mapping[str, Any]) -> EnvSpec | None:
    """Returns the registration in `env_args`, unless it is another environment's (`eval --env`)."""
    spec = None if arguments.get(SPEC) is None else spec_from_fields(arguments[SPEC])
    if spec is None or name not in (spec.id, spec.id.removesuffix(f"-v{spec.version}")):
        return None
    given = spec.kwargs | {key: value for key, value in arguments.items() if key != SPEC}
    calls = [(spec.entry_point, given), (spec.vector_entry_point, given)]
    for entry, its_arguments in calls + [(one.entry_point, one.kwargs) for one in spec.additional_wrappers]:
        if isinstance(entry, str):  # Gymnasium would import anything, but not from the working directory
            import_env(entry, its_arguments or {})
    return spec


def _time_limit(given: object) -> int | None:
    """Checks `max_episode_steps`. None stands for the environment's own limit."""
    steps = as_plain_json(given)
    if isinstance(steps, str):
        with suppress(ValueError):
            steps = int(steps)
    if steps is not None and not (type(steps) is int and (steps > 0 or steps == _NO_LIMIT)):
        raise InputError(
            f"env_args.{_TIME_LIMIT} is {steps!r}, but should be a whole number above 0, or -1 for no limit."
        )
    return steps


def _stop_mujoco_timers() -> None:
    """MuJoCo's Python package turns its profiler on, which reads the clock around every stage of a step."""
    callbacks = sys.modules.get("mujoco._callbacks")
    # The getter shows only a timer that the user has set. The setter cannot clear the package's own.
    if callbacks and callbacks.get_mjcb_time() is None:
        with suppress(ValueError):  # Windows does not look for the name in a library's dependencies
            ctypes.c_void_p.in_dll(ctypes.CDLL(callbacks.__file__), "mjcb_time").value = None
