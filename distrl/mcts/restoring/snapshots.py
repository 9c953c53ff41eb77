"""Saves and restores an environment's state: with `get_state` if it has that, and otherwise by deep copy."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym

from distrl.core.errors import InputError
from distrl.envs.calls import EnvCall
from distrl.mcts.restoring.generators import ATOMS, generators_in

# These only check, render or record, so copies leave them out.
PASSIVE_WRAPPERS = (
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.HumanRendering,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
)
_CONSTANTS = ("spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata")
_COPY_HOOKS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")

Memo = dict[int, Any]  # as in `copy.deepcopy`: maps an object's id to what a copy uses in its place


class Snapshot(NamedTuple):
    env: Any  # the copied layers, which may wrap the scratch environment
    state: Any  # what the scratch environment's `get_state` returned
    constants: Memo  # the objects shared with the real environment, and the scratch environment
    shared: Memo  # the objects that copies of this snapshot share: constants, generators and spaces


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)


def stateful_layer(env: Any) -> Any:
    """The outermost layer that has `get_state` and `set_state`, or None."""
    return next((one for one in layers(env) if hasattr(one, "get_state") and hasattr(one, "set_state")), None)


def constants_of(envs: Iterable[Any]) -> Memo:
    return {id(one): one for env in envs for name, one in vars(env).items() if _is_constant(env, name, one)}


def own_generators(env: Any) -> list[Any]:
    return generators_in(env, constants_of(layers(env)))


def time_limits(env: Any) -> list[Any]:
    return [one for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit)]


class Snapshots:
    """Makes copies of real environments that can be stepped, saved and restored.

    `set_state` is never called on a real environment, but on a second instance, the scratch environment. The
    wrappers around it are deep copies. `make` builds the scratch environment. If it is None, because the
    constructor's arguments are unknown, a copy of the real environment is used.
    """

    def __init__(self, make: Callable[[], Any] | None) -> None:
        self.make = make and functools.partial(self._make_with_calls, make)
        self._calls: list[EnvCall] = []
        self._scratch_env: Any = None
        self.scratch: Any = None

    def copy_real(self, env: Any) -> tuple[Any, Memo]:
        """A copy of a real environment, and its constants. The caller must reseed its generators."""
        outer, owner = list(layers(env)), stateful_layer(env)
        constants = constants_of(outer)
        if owner is not None:
            outer, constants[id(owner)] = outer[: outer.index(owner)], self._scratch_for(owner)
            _set_state(self.scratch, _get_state(owner))
        memo, copied = dict(constants), self.scratch
        for layer in reversed(outer):
            copied = memo[id(layer)] = copied if isinstance(layer, PASSIVE_WRAPPERS) else _copy(layer, memo)
        if getattr(copied.unwrapped, "render_mode", None) == "human":
            copied.unwrapped.render_mode = None
        return copied, {id(one): one for one in constants.values()}

    def observation(self, env: Any) -> Any:
        """The current observation of `env`, if `set_state` returns it and no wrapper can change it."""
        owner = stateful_layer(env)
        outer = itertools.takewhile(lambda layer: layer is not owner, layers(env))
        harmless = (*PASSIVE_WRAPPERS, gym.wrappers.TimeLimit)
        if owner is None or not all(isinstance(one, harmless) for one in outer):
            return None
        return copy.deepcopy(_set_state(self._scratch_for(owner), _get_state(owner)))

    def generators(self, copied: Any, constants: Memo) -> list[Any]:
        return generators_in(copied, constants.keys() - {id(self.scratch)})

    def save_root(self, copied: Any, constants: Memo) -> Snapshot:
        """Saves what `copy_real` returned, once its generators have been reseeded."""
        spaces = [
            one for layer in layers(copied) for one in vars(layer).values() if isinstance(one, gym.Space)
        ]
        shared = constants | {id(one): one for one in (*self.generators(copied, constants), *spaces)}
        return self.save(copied, Snapshot(None, None, constants, shared))

    def save(self, copied: Any, source: Snapshot) -> Snapshot:
        """Saves a copy that was restored from `source`. The copy must not be stepped again."""
        state = None if self.scratch is None else _get_state(self.scratch)
        return Snapshot(copied, state, source.constants, source.shared)

    def restore(self, snapshot: Snapshot) -> Any:
        """A copy that can be stepped until the next call."""
        if self.scratch is not None:
            _set_state(self.scratch, snapshot.state)
        return _copy(snapshot.env, snapshot.shared.copy())

    @contextlib.contextmanager
    def preserving(self, env: Any) -> Iterator[None]:
        """A copied scratch environment may share a simulator with `env`, so that is put back on exit."""
        owner = stateful_layer(env) if self.make is None else None
        state = None if owner is None else _get_state(owner)
        try:
            yield
        finally:
            if owner is not None and self.scratch is not None:
                _set_state(self.scratch, state)

    def call(self, call: EnvCall) -> None:
        """Repeats a call to the real environments on the scratch environment, and on all that are made."""
        self._calls.append(call)
        if self._scratch_env is not None:
            call.apply(self._scratch_env)

    def close(self) -> None:
        if self._scratch_env is not None:
            self._scratch_env.close()

    def _make_with_calls(self, make: Callable[[], Any]) -> Any:
        env = make()
        if self._calls:
            env.reset(seed=0)  # as the real environments were, before they got them
        for call in self._calls:
            call.apply(env)
        return env

    def _scratch_for(self, owner: Any) -> Any:
        if self.scratch is None and self.make:
            self._scratch_env = self.make()
            self._scratch_env.reset(seed=0)
            self.scratch = stateful_layer(self._scratch_env)
        elif self.scratch is None:
            self.scratch = _copy_as_scratch(owner)
        if type(self.scratch) is not type(owner):
            raise TypeError(
                f"its get_state is that of {type(owner).__name__}, unlike the run's environment's"
            )
        return self.scratch


def _get_state(owner: Any) -> Any:
    """Includes the count of an inner time limit, which a user's `get_state` easily forgets."""
    return _copy(owner.get_state(), {}), [limit._elapsed_steps for limit in time_limits(owner)]


def _set_state(owner: Any, state: Any) -> Any:
    returned = owner.set_state(_copy(state[0], {}))
    for limit, elapsed in zip(time_limits(owner), state[1], strict=True):
        limit._elapsed_steps = elapsed
    return returned


def _copy_as_scratch(owner: Any) -> Any:
    """A deep copy that shares the attributes that cannot be copied, such as a lock or a native handle."""
    memo, inner = constants_of(layers(owner)), {id(layer): layer for layer in layers(owner)}
    for layer in inner.values():
        for name, value in vars(layer).items() if _copies_plainly(type(layer)) else ():  # type: ignore[arg-type]
            try:
                _copy(value, memo | inner)
            except Exception as error:
                if any(hasattr(one, "__del__") for one in inner.values()):
                    raise InputError(
                        f"Search needs a second instance of the environment, but its '{name}' cannot be "
                        f"copied ({error}), and its __del__ could close one that is shared. Give it a "
                        "__deepcopy__ method."
                    ) from None
                memo[id(value)] = value
    scratch = copy.deepcopy(owner, memo)
    if isinstance(scratch.unwrapped, gym.utils.EzPickle):  # copying it ran its constructor again
        scratch.reset(seed=0)
    return scratch


def _is_constant(layer: Any, name: str, value: Any) -> bool:
    # The table of Gymnasium's text games takes a thousand times as long to copy as a step does.
    is_table = name == "P" and type(layer).__module__.startswith("gymnasium.envs.toy_text")
    return name in _CONSTANTS or is_table or type(value).__module__.startswith("pygame")


@functools.cache
def _copies_plainly(kind: type) -> bool:
    """Whether copying an instance's `__dict__` is all that `copy.deepcopy` would do."""
    own = (vars(base) for base in kind.__mro__[:-1])
    return not any(names.get("__slots__") or names.keys() & set(_COPY_HOOKS) for names in own)


def _is_immutable(one: Any) -> bool:
    if type(one) is not tuple:
        return type(one) in ATOMS
    return ATOMS.issuperset(map(type, one)) or all(map(_is_immutable, one))


def _copy(one: Any, memo: Memo) -> Any:
    """`copy.deepcopy`, several times as fast on an environment, most of whose attributes are numbers."""
    if id(one) in memo:
        return memo[id(one)]
    if _is_immutable(one):
        return one
    if not (isinstance(one, gym.Env) and _copies_plainly(type(one))):  # type: ignore[arg-type]
        return copy.deepcopy(one, memo)
    copied = memo[id(one)] = object.__new__(type(one))
    copied.__dict__ = {
        name: value if type(value) in ATOMS else _copy(value, memo) for name, value in vars(one).items()
    }
    return copied
