"""Runs one connector of a pipeline, and holds each environment's carry for it."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distrl.connectors.connector import Connector, overrides
from distrl.connectors.registry import name_of
from distrl.core.errors import InputError, blame
from distrl.core.specs import Array, Arrays, Column, Columns, Index, is_observation, signal_column, take

_DTYPES = ("float32", "uint8", "int64", "bool")


class Stage:
    """Runs a built-in connector, whose results need no checks."""

    def __init__(self, connector: Connector, columns: Columns, slots: int) -> None:
        self.connector = connector
        self.name = name_of(connector)
        self.columns = connector.setup(dict(columns))
        self._initial = {name: np.array(value) for name, value in connector.initial_carry().items()}
        self._carry = {name: np.repeat(value[None], slots, 0) for name, value in self._initial.items()}
        self.carries = bool(self._carry)

    def does(self, method: str) -> bool:
        return overrides(self.connector, method)

    @property
    def rewards_observations(self) -> bool:
        return self.does("reward") and self.connector._reward_reads_observations

    @property
    def needs_arrays(self) -> bool:
        """Whether it does more than its forms for tensors can."""
        return self.rewards_observations or self.does("learn") or self.does("state")

    def clear(self, slots: Index) -> None:
        for name, value in self._initial.items():
            self._carry[name][slots] = value

    def select(self, slots: Array) -> "Stage":
        """The same connector, with copies of the carries of these `slots`."""
        selected = copy.copy(self)
        selected._carry = take(self._carry, slots)
        return selected

    def observation(self, obs: Arrays, slots: Index) -> Arrays:
        result: Arrays = self._call_with_carry(self.connector.observation, obs, slots)
        return result

    def action(self, actions: Array, slots: Index) -> Any:
        return self._call_with_carry(self.connector.action, actions, slots)

    def reward(self, steps: Arrays) -> Arrays:
        return self.connector.reward(steps)

    def learn(self, obs: Arrays) -> None:
        self.connector.learn(obs)

    def state(self) -> Arrays:
        return self.connector.state()

    def load(self, state: Arrays) -> None:
        self.connector.load(state)

    def _call_with_carry(self, method: Any, batch: Any, slots: Index) -> Any:
        if not self._carry:
            return method(batch, {})
        carry = {name: rows.copy() for name, rows in take(self._carry, slots).items()}
        result = method(batch, carry)
        for name, rows in self._carry.items():
            if rows.dtype.kind != "f" and np.asarray(carry[name]).dtype.kind == "f":
                raise ValueError(f"carry['{name}'] would lose its fractions; start it as a float")
            rows[slots] = carry[name]
        return result


class UserStage(Stage):
    """Runs a user's connector on copies of its inputs, and checks what it returns."""

    def __init__(self, connector: Connector, columns: Columns, slots: int) -> None:
        with blame("connector", name_of(connector)):
            super().__init__(connector, columns, slots)
            self.columns = self._checked_columns(self.columns, columns)
        must_share = self.does("learn") and self.does("observation")
        if (must_share or self.does("state")) and not (self.does("state") and self.does("load")):
            raise InputError(
                f"The connector '{self.name}' needs both state() and load(), or what it learns would reach "
                "neither the actors nor a checkpoint."
            )

    def observation(self, obs: Arrays, slots: Index) -> Arrays:
        with blame("connector", self.name):
            result = super().observation(_copies(obs), slots)
            if not isinstance(result, Mapping) or result.keys() != self.columns.keys():
                found = list(result) if isinstance(result, Mapping) else type(result).__name__
                raise ValueError(
                    f"observation() returned {found}, not a dict of {list(self.columns)}. If that is meant, "
                    "return those columns from setup()"
                )
            rows = len(next(iter(obs.values())))
            return {name: _conformed(name, result[name], one, rows) for name, one in self.columns.items()}

    def action(self, actions: Array, slots: Index) -> Any:
        with blame("connector", self.name):
            result = super().action(actions.copy(), slots)
            expected = Column(actions.shape[1:], actions.dtype.name)
            return _conformed("action", result, expected, len(actions))

    def reward(self, steps: Arrays) -> Arrays:
        with blame("connector", self.name):
            result = super().reward(_copies(steps))
            known = [name for name in steps if name.startswith("reward")]
            known += map(signal_column, self.connector.signals)
            if not isinstance(result, Mapping) or not set(result) <= set(known):
                raise ValueError(
                    f"reward() should return a dict with keys among {known}. List a new signal in the "
                    "class's `signals`"
                )
            if missing := [name for name in self.connector.signals if signal_column(name) not in result]:
                raise ValueError(f"reward() should return '{signal_column(missing[0])}', as `signals` says")
            rows = len(steps["reward"])
            return {name: _conformed(name, value, Column(()), rows) for name, value in result.items()}

    def learn(self, obs: Arrays) -> None:
        with blame("connector", self.name):
            super().learn(_copies(obs))

    def state(self) -> Arrays:
        with blame("connector", self.name):
            state = {str(name): np.array(value, order="C") for name, value in super().state().items()}
            for name, value in state.items():
                if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
                    raise ValueError(f"state()['{name}'] should hold finite numbers")
                if value.dtype.kind == "u" and value.itemsize > 1:  # the wire has no such type
                    state[name] = value.astype(np.int64)
            return state

    def load(self, state: Arrays) -> None:
        with blame("connector", self.name):
            super().load(_copies(state))

    def _checked_columns(self, columns: Any, given: Columns) -> Columns:
        described = list(columns.values()) if isinstance(columns, Mapping) else []
        if not described or not all(isinstance(column, Column) for column in described):
            raise InputError(f"The connector '{self.name}': setup() should return a dict of Column by name.")
        checked = {}
        for name, column in columns.items():
            dtype = np.dtype(column.dtype).name
            if not (name in given or is_observation(name)) or dtype not in _DTYPES:
                raise InputError(
                    f"The connector '{self.name}' makes the column '{name}' of {dtype}. A column's name is "
                    f"obs or starts with obs/, and its type is one of {', '.join(_DTYPES)}."
                )
            checked[name] = column = replace(column, shape=tuple(map(int, column.shape)), dtype=dtype)
            if len(column.shape) == 3 and column == Column(column.shape, dtype) != given.get(name):
                # An image, though nothing says so. `channel_order` will find it, unless it has already run.
                kind = given[name].kind if name in given else "vector"
                checked[name] = replace(column, kind=kind, peak=1.0 if dtype == "bool" else 0.0)
        return checked


def _copies(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _conformed(name: str, value: Any, column: Column, rows: int) -> Array:
    given = np.asarray(value)
    if given.shape != (rows, *column.shape):
        raise ValueError(f"'{name}' has the shape {given.shape}, but should have {(rows, *column.shape)}")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(given, column.dtype, order="C")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"'{name}' holds NaN or infinity")
    if array.dtype.kind != "f" and given.dtype != array.dtype and not np.array_equal(array, given):
        raise ValueError(f"'{name}' holds values that its type, {column.dtype}, cannot")
    return array
