"""Loads a user's algorithm, and wraps it so that a wrong result or an exception gets a clear message."""

# mypy: disable-error-code="type-abstract"

import functools
import inspect
import logging
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from distrl.algorithms.base import BaseAlgorithm
from distrl.algorithms.plugin.bases import Acting, Algorithm, Learning, Network
from distrl.compute.device import seeded
from distrl.core.errors import InputError, blame
from distrl.core.fragment import Fragment
from distrl.core.imports import import_class
from distrl.core.interfaces import UNCLIPPED_ACTION, UPDATES, Demand, Exportable, Hardware, Retraced, Task
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.parameters import Weights
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import MASK, Array, Arrays, Column, Columns

log = logging.getLogger(__name__)

T = TypeVar("T")

_RESERVED = {"obs", "reward", "terminated", "truncated", "valid", "continues", UNCLIPPED_ACTION, MASK}
_NUMBER_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_PUBLIC = "distrl.algorithms.plugin"


def _call(name: str, expected: type[T], method: Callable[..., object], *arguments: object) -> T:
    with blame("algorithm", name):
        result = method(*arguments)
    if not isinstance(result, expected):
        problem = f"returned {reprlib.repr(result)}, but should return {expected.__name__}"
        raise _interface_error(name, method, problem)
    return result


def _interface_error(name: str, method: Callable[..., object], problem: str) -> InputError:
    return InputError(f"algorithm '{name}': {method.__qualname__} {problem}.")


class GuardedAlgorithm(BaseAlgorithm):
    """`load_algorithm` makes a subclass of this for each user's class, which is its `kind`."""

    name: ClassVar[str]
    kind: ClassVar[type[Algorithm]]

    def __init__(self, settings: Any, task: Task) -> None:
        self._own = _call(self.name, Algorithm, self.kind, settings, task)
        super().__init__(settings, task)
        self._columns = self.columns(settings, task.actions, task.network)

    @classmethod
    def defaults(cls, spaces: Spaces, has_images: bool) -> dict[str, Any]:
        return _call(cls.name, dict, cls.kind.defaults, spaces, has_images)

    @classmethod
    def columns(cls, settings: Any, actions: ActionLayout, network: Any) -> Columns:
        method = cls.kind.columns
        columns = _call(cls.name, dict, method, settings, actions, network)
        if columns.get("action") != actions.column:
            raise _interface_error(cls.name, method, 'should include {"action": actions.column}')
        for key, column in columns.items():
            if not (isinstance(column, Column) and column.dtype in _NUMBER_TYPES):
                problem = f"should give {key!r} a Column of {', '.join(_NUMBER_TYPES)}"
                raise _interface_error(cls.name, method, problem)
            if not str(key).isidentifier() or key in _RESERVED or key.startswith(("final_", "episode_")):
                problem = f"has {key!r}, which is taken or not a plain name. Rename it"
                raise _interface_error(cls.name, method, problem)
        return columns

    @classmethod
    def total_envs(cls, settings: Any) -> int:
        return max(_call(cls.name, int, cls.kind.total_envs, settings), 1)

    def demand(self) -> Demand:
        demand = _call(self.name, Demand, self._own.demand)
        minimums = (demand.fragment_length, 1), (demand.fragments, 1), (demand.max_lag or 0, 0)
        if not all(isinstance(number, int) and number >= bound for number, bound in minimums):
            needed = "whole numbers: a length and a count from 1, and a lag from 0 or None"
            problem = f"returned {demand}, but should have {needed}"
            raise _interface_error(self.name, self._own.demand, problem)
        return demand

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> "GuardedActing":
        with seeded(0, torch.device("cpu")):  # loading a policy leaves the caller's generator alone
            own = _call(self.name, Acting, self._own.acting, rng, place)
        if self._task.acting_device != "cpu":
            self._move_networks(own)
        return GuardedActing(self.name, own, self._columns, len(self._task.signals))

    def module(self, weights: Arrays, critic: Arrays) -> torch.nn.Module:
        own = _call(self.name, Acting, self._own.acting, np.random.default_rng(0), 0.0)
        _call(self.name, object, own.load, weights)
        if not isinstance(module := getattr(own, "policy", None), torch.nn.Module):
            raise InputError(f"algorithm '{self.name}': its acting half has no torch module as `policy`.")
        return module

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> "GuardedLearning":
        with seeded(seed, torch.device(hardware.device)):
            own = _call(self.name, Learning, self._own.learning, seed, sight, hardware)
        return GuardedLearning(self.name, own, self.metrics)

    def _move_networks(self, acting: Acting) -> None:
        """Moves each `plugin.Network` to the actor's device. The user moves any other module."""
        modules = [one for one in vars(acting).values() if isinstance(one, torch.nn.Module)]
        parts = torch.nn.ModuleList(modules)
        for part in parts.modules():
            if isinstance(part, Network) and next(part.parameters()).is_cpu:
                part.act_on(torch.device(self._task.acting_device), self._task.acting_mode)
        if all(one.is_cpu for one in parts.parameters()):
            log.warning(
                "algorithm '%s' acts on the CPU in spite of actor_device. Build its policy from "
                "plugin.Network, or move it to task.acting_device.",
                self.name,
            )


class ExportableAlgorithm(GuardedAlgorithm):
    """For a `kind` that is `Exportable`."""

    def exported(self, weights: Arrays) -> torch.nn.Module:
        assert isinstance(self._own, Exportable)
        return _call(self.name, torch.nn.Module, self._own.exported, weights)


class GuardedActing:
    def __init__(self, name: str, own: Acting, columns: Columns, signals: int) -> None:
        self._name, self._own, self._columns, self._signals = name, own, columns, signals

    def load(self, weights: Arrays) -> None:
        _call(self._name, object, self._own.load, weights)

    def explore(self, inputs: Arrays) -> Arrays:
        return self._choose(self._own.explore, inputs)

    def exploit(self, inputs: Arrays) -> Arrays:
        return self._choose(self._own.exploit, inputs)

    @torch.no_grad()
    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        return _call(self._name, Retraced, self._own.retrace, inputs, action)

    @torch.no_grad()
    def value(self, inputs: Arrays, action: Array | None) -> Array:
        needed = [len(next(iter(inputs.values()))), self._signals]
        with blame("algorithm", self._name):
            values = np.asarray(self._own.value(inputs, action), float)
        if list(values.shape) != needed and [*values.shape, 1] != needed:
            problem = f"returned the shape {list(values.shape)}, not {needed}"
            raise _interface_error(self._name, self._own.value, problem)
        return values.reshape(needed)

    @torch.no_grad()
    def _choose(self, method: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
        given, envs = _call(self._name, dict, method, inputs), len(next(iter(inputs.values())))
        if given.keys() != self._columns.keys():
            problem = f"returned {list(given)}, but the algorithm's `columns` are {list(self._columns)}"
            raise _interface_error(self._name, method, problem)
        with blame("algorithm", self._name):
            chosen = {key: np.asarray(given[key], one.dtype) for key, one in self._columns.items()}
        for key, column in self._columns.items():
            if (shape := list(chosen[key].shape)) != (needed := [envs, *column.shape]):
                problem = f"returned '{key}' of the shape {shape}, not {needed}"
                raise _interface_error(self._name, method, problem)
        return chosen


class GuardedLearning:
    replay_store, is_sharded = None, False

    def __init__(self, name: str, own: Learning, metrics: Mapping[str, str]) -> None:
        self._name, self._own = name, own
        self._declared = {_metric_pattern(key) for key in (*metrics, UPDATES)}

    def prepare(self, batch: Fragment) -> Fragment:
        """Uploads nothing, because a user's algorithm takes arrays and uploads what it needs."""
        return batch

    def update(self, batch: Fragment, progress: float) -> dict[str, float]:
        if not batch.steps:
            return {}
        method, metrics = self._own.update, {}
        for key, value in _call(self._name, dict, method, batch, progress).items():
            if _metric_pattern(str(key)) not in self._declared:
                problem = f"returned {key!r}. Add that to the algorithm's `metrics`"
                raise _interface_error(self._name, method, problem)
            try:
                metrics[key] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise _interface_error(self._name, method, f"should return one number as {key!r}") from None
        return metrics

    def weights(self) -> Weights:
        return _call(self._name, Weights, self._own.weights)

    def state(self) -> Arrays:
        state = _call(self._name, dict, self._own.state)
        for key, array in state.items():
            if not (isinstance(array, np.ndarray) and array.dtype.name in _NUMBER_TYPES):
                problem = f"should give {key!r} as a NumPy array of {', '.join(_NUMBER_TYPES)}"
                raise _interface_error(self._name, self._own.state, problem)
        # Copies, as training goes on while they are written. safetensors ignores an array's strides.
        return {key: np.array(array, order="C") for key, array in state.items()}

    def load(self, state: Arrays) -> None:
        _call(self._name, object, self._own.load, state)

    def inherit(self, state: Arrays) -> None:
        _call(self._name, object, self._own.inherit, state)

    def close(self) -> None:
        _call(self._name, object, self._own.close)


def _metric_pattern(metric: str) -> tuple[str, str]:
    """The metric's name, and a slash if it has a label."""
    return metric.partition("/")[:2]


def load_algorithm(name: str) -> type[GuardedAlgorithm]:
    return _guarded(name, import_class(name, "algorithm", Algorithm, f"{_PUBLIC}.Algorithm"))


@functools.cache
def _guarded(name: str, kind: type[Algorithm]) -> type[GuardedAlgorithm]:
    if problem := _find_problem(kind):
        raise InputError(f"algorithm '{name}' {problem}.")
    with blame("algorithm", name):  # a stored config is read back from JSON
        kind.settings_type.model_validate(kind.settings_type().model_dump(mode="json"))
    shared = {one: getattr(kind, one) for one in ("section", "settings_type", "metrics", "is_learner_bound")}
    base = ExportableAlgorithm if issubclass(kind, Exportable) else GuardedAlgorithm
    return type(kind.__name__, (base,), {"name": name, "kind": kind, **shared})


def _find_problem(kind: type[Algorithm]) -> str | None:
    """What is wrong with the class, as far as can be told without building it."""
    if inspect.isabstract(kind):
        return f"lacks these methods: {', '.join(sorted(kind.__abstractmethods__))}. Add them"
    for method in ("defaults", "columns", "total_envs"):
        if not isinstance(inspect.getattr_static(kind, method), staticmethod | classmethod):
            return f"is asked for `{method}` before it is built. Make that a @staticmethod"
    if not isinstance(getattr(kind, "section", None), str):
        return 'should name its section of a config. Add a line such as `section = "mine"` to the class'
    if not (isinstance(kind.settings_type, type) and issubclass(kind.settings_type, Settings)):
        return f"should have a subclass of {_PUBLIC}.Settings as its `settings_type`"
    if required := [key for key, field in kind.settings_type.model_fields.items() if field.is_required()]:
        return f"has no default for {kind.section}.{required[0]}. Give every setting one"
    if not isinstance(kind.metrics, Mapping) or not all(
        isinstance(text, str) for pair in kind.metrics.items() for text in pair
    ):
        return 'should have a dict of names and meanings as its `metrics`, such as {"loss": "The loss."}'
    return None
