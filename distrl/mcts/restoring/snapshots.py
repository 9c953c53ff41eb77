"""An environment's state: by `get_state` where it has that, and for all else by a deep copy."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym

from distrl.core.errors import InputError
from distrl.mcts.restoring.generators import ATOMS, generators_in

# These only check, draw or record, which a simulated step should not.
ONLOOKERS = (
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.HumanRendering,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
)
_CONSTANTS = ("spec", "_cached_spec", "_saved_kwargs", "metadata", "_metadata")
_COPY_HOOKS = ("__deepcopy__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__new__")

Memo = dict[int, Any]  # by an object's id, what stands for it in a copy


class Snapshot(NamedTuple):
    env: Any  # the layers that are copied. Below them may lie the twin
    state: Any  # the twin's
    constants: Memo  # what it has in common with the real environment, and the twin
    shared: Memo  # what all copies of it have in common: those, its generators and its spaces


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper in."""
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)


def restoring_layer(env: Any) -> Any:
    return next((one for one in layers(env) if hasattr(one, "get_state") and hasattr(one, "set_state")), None)


def constants_of(envs: Iterable[Any]) -> Memo:
    return {id(one): one for env in envs for name, one in vars(env).items() if _is_constant(env, name, one)}


def own_generators(env: Any) -> list[Any]:
    return generators_in(env, constants_of(layers(env)))


def time_limits(env: Any) -> list[Any]:
    return [one for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit)]


class Snapshots:
    """A state is set on a twin, which is a second instance, and never on the real environment.

    The wrappers outside the layer that has `get_state` are copied. `make` builds the twin. Without it,
    the twin is a copy of the real environment, whose arguments nobody else knows.
    """

    def __init__(self, make: Callable[[], Any] | None) -> None:
        self.make = make
        self._twin_env: Any = None
        self.twin: Any = None

    def take(self, env: Any) -> tuple[Any, Memo]:
        """A copy of a real environment, and its constants. Its generators would foretell the real draws."""
        outer, owner = list(layers(env)), restoring_layer(env)
        constants = constants_of(outer)
        if owner is not None:
            outer, constants[id(owner)] = outer[: outer.index(owner)], self._twin_of(owner)
            _set_state(self.twin, _get_state(owner))
        memo, copied = dict(constants), self.twin
        for layer in reversed(outer):
            copied = memo[id(layer)] = copied if isinstance(layer, ONLOOKERS) else _copy(layer, memo)
        if getattr(copied.unwrapped, "render_mode", None) == "human":
            copied.unwrapped.render_mode = None
        return copied, {id(one): one for one in constants.values()}

    def observation(self, env: Any) -> Any:
        """A real environment's present one, if `set_state` returns that and no wrapper could change it."""
        owner = restoring_layer(env)
        outer = itertools.takewhile(lambda layer: layer is not owner, layers(env))
        if owner is None or not all(isinstance(one, (*ONLOOKERS, gym.wrappers.TimeLimit)) for one in outer):
            return None
        return copy.deepcopy(_set_state(self._twin_of(owner), _get_state(owner)))

    def generators(self, copied: Any, constants: Memo) -> list[Any]:
        return generators_in(copied, constants.keys() - {id(self.twin)})

    def keep_first(self, copied: Any, constants: Memo) -> Snapshot:
        """Of what `take` gave, once its generators have new seeds."""
        spaces = [
            one for layer in layers(copied) for one in vars(layer).values() if isinstance(one, gym.Space)
        ]
        shared = constants | {id(one): one for one in (*self.generators(copied, constants), *spaces)}
        return self.keep(copied, Snapshot(None, None, constants, shared))

    def keep(self, copied: Any, source: Snapshot) -> Snapshot:
        """Of a copy that was restored from `source`, and is not stepped again."""
        state = None if self.twin is None else _get_state(self.twin)
        return Snapshot(copied, state, source.constants, source.shared)

    def restore(self, snapshot: Snapshot) -> Any:
        """A copy that may be stepped, until the next is restored."""
        if self.twin is not None:
            _set_state(self.twin, snapshot.state)
        return _copy(snapshot.env, snapshot.shared.copy())

    @contextlib.contextmanager
    def guarding(self, env: Any) -> Iterator[None]:
        """A copied twin may share a simulator's handle with `env`, so it ends in that one's state."""
        owner = restoring_layer(env) if self.make is None else None
        state = None if owner is None else _get_state(owner)
        try:
            yield
        finally:
            if owner is not None and self.twin is not None:
                _set_state(self.twin, state)

    def close(self) -> None:
        if self._twin_env is not None:
            self._twin_env.close()

    def _twin_of(self, owner: Any) -> Any:
        if self.twin is None and self.make is None:
            self.twin = _copied_twin(owner)
        elif self.twin is None and self.make:
            self._twin_env = self.make()
            self._twin_env.reset(seed=0)
            self.twin = restoring_layer(self._twin_env)
        if type(self.twin) is not type(owner):
            raise TypeError(
                f"its get_state is that of {type(owner).__name__}, unlike the run's environment's"
            )
        return self.twin


def _get_state(owner: Any) -> Any:
    """A time limit within counts too, since whoever wraps `gymnasium.make` seldom thinks of it."""
    return _copy(owner.get_state(), {}), [limit._elapsed_steps for limit in time_limits(owner)]


def _set_state(owner: Any, state: Any) -> Any:
    returned = owner.set_state(_copy(state[0], {}))
    for limit, elapsed in zip(time_limits(owner), state[1], strict=True):
        limit._elapsed_steps = elapsed
    return returned


def _copied_twin(owner: Any) -> Any:
    """It shares the attributes that cannot be copied, such as a lock or a simulator's handle."""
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
    twin = copy.deepcopy(owner, memo)
    if isinstance(twin.unwrapped, gym.utils.EzPickle):  # its copy is newly made
        twin.reset(seed=0)
    return twin


def _is_constant(layer: Any, name: str, value: Any) -> bool:
    # The table of Gymnasium's text games takes a thousand times as long to copy as a step does.
    is_table = name == "P" and type(layer).__module__.startswith("gymnasium.envs.toy_text")
    return name in _CONSTANTS or is_table or type(value).__module__.startswith("pygame")


@functools.cache
def _copies_plainly(kind: type) -> bool:
    own = (vars(base) for base in kind.__mro__[:-1])
    return not any(names.get("__slots__") or names.keys() & set(_COPY_HOOKS) for names in own)


def _is_frozen(one: Any) -> bool:
    if type(one) is not tuple:
        return type(one) in ATOMS
    return ATOMS.issuperset(map(type, one)) or all(map(_is_frozen, one))


def _copy(one: Any, memo: Memo) -> Any:
    """`copy.deepcopy`, several times as fast on an environment, most of whose attributes are numbers."""
    if id(one) in memo:
        return memo[id(one)]
    if _is_frozen(one):
        return one
    if not (isinstance(one, gym.Env) and _copies_plainly(type(one))):  # type: ignore[arg-type]
        return copy.deepcopy(one, memo)
    copied = memo[id(one)] = object.__new__(type(one))
    copied.__dict__ = {
        name: value if type(value) in ATOMS else _copy(value, memo) for name, value in vars(one).items()
    }
    return copied
