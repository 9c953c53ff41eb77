"""The class that every connector extends."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from distrl.core.interfaces import Tensors
from distrl.core.spaces import Actions
from distrl.core.specs import Array, Arrays, Columns

if TYPE_CHECKING:
    from torch import Tensor


class Connector:
    """One stage of a pipeline. Override only what yours does. Arrays are batches: [row, ...].

    A connector takes its arguments from a config, so they are plain values.
    """

    # The reward signals that `reward` adds, each with defaults for its keys in the `rewards` section.
    signals: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    # The pipeline sets these before `setup`.
    seed: int
    actions: Actions | None

    _reward_reads_observations: ClassVar[bool] = True  # if not, a fragment need not be cut at its place
    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        connector = super().__new__(cls)
        connector._given = copy.deepcopy((args, kwargs))  # for `Pipeline.to_config`
        return connector

    def setup(self, columns: Columns) -> Columns:
        """From the columns that come in, those that go out."""
        return columns

    def initial_carry(self) -> Arrays:
        """What one environment or agent carries at the start of an episode."""
        return {}

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        """`carry` has a row for each row of `obs`; change it to remember something until the next step."""
        return obs

    def action(self, actions: Array, carry: Arrays) -> Any:
        """For `action_connectors`."""
        return actions

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        """`observation` on torch tensors, for `distrl export`."""
        return obs

    def export_action(self, actions: "Tensor", carry: Tensors) -> Any:
        """`action` on torch tensors, for `distrl export`."""
        return actions

    def reward(self, steps: Arrays) -> Arrays:
        """New values for `reward` or `reward/NAME`. The learner calls it once for each batch."""
        return {}

    def learn(self, obs: Arrays) -> None:
        """The learner shows each batch once. What `state` then returns goes to every actor."""

    def state(self) -> Arrays:
        """What it has learned."""
        return {}

    def load(self, state: Arrays) -> None:
        """The inverse of `state`."""


def overrides(connector: Connector, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(Connector, method)
