"""The base class of connectors."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from distrl.core.interfaces import Tensors
from distrl.core.spaces import Actions
from distrl.core.specs import Array, Arrays, Columns

if TYPE_CHECKING:
    from torch import Tensor


class Connector:
    """One step of a `Pipeline`, which changes observations, actions or rewards.

    Subclass it, override only the methods that you need, and list the class in a config as `module:Class`.
    The constructor's arguments come from the config, so they must be plain values. Every array is a batch
    `[row, ...]`, with a row for each environment, agent or step.

    Attributes:
        signals: The reward signals that `reward` adds, each with defaults for its keys in the config's
            `rewards` section, such as `{"bonus": {"weight": 0.1}}`.
        seed: A seed for the connector's own random numbers. The pipeline sets it before `setup`.
        actions: The action space in a pipeline for actions, or else None. It is also set before `setup`.

    Example:
        ```python
        class Halve(Connector):
            def observation(self, obs, carry):
                return {"obs": obs["obs"] / 2}
        ```
    """

    signals: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    # The pipeline sets these before `setup`.
    seed: int
    actions: Actions | None

    _reward_reads_observations: ClassVar[bool] = True  # if not, a fragment need not store its output
    _constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _script_name = ""  # in the config, if the class is from a script

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        connector = super().__new__(cls)
        connector._constructor_arguments = copy.deepcopy((args, kwargs))  # for `Pipeline.to_config`
        return connector

    def setup(self, columns: Columns) -> Columns:
        """Declares the columns that `observation` returns. It is called again if the pipeline is edited.

        Args:
            columns: The `Column` of each incoming array, by name.

        Returns:
            The outgoing columns. A new name is `obs` or starts with `obs/`, and a type is float32, uint8,
                int64 or bool.
        """
        return columns

    def initial_carry(self) -> Arrays:
        """Declares what one environment or agent remembers from step to step.

        Returns:
            The values at the start of an episode, by name, without a batch axis.
        """
        return {}

    def observation(self, obs: Arrays, carry: Arrays) -> Arrays:
        """Changes a batch of observations.

        Args:
            obs: Arrays `[row, ...]`, by column name.
            carry: The arrays of `initial_carry`, with a row for each row of `obs`. Change them to remember
                something until the next step.

        Returns:
            The arrays that `setup` has declared.
        """
        return obs

    def action(self, actions: Array, carry: Arrays) -> Any:
        """Changes a batch of actions. A connector with this method belongs in `action_connectors`.

        Args:
            actions: An index `[row]` for one Discrete. For other spaces `[row, value]`, with each discrete
                choice counted from zero and then the continuous values.
            carry: As for `observation`.

        Returns:
            Actions of the same shape.
        """
        return actions

    def export_observation(self, obs: Tensors, carry: Tensors) -> Tensors:
        """Does what `observation` does, on torch tensors. `distrl export` needs it."""
        return obs

    def export_action(self, actions: "Tensor", carry: Tensors) -> Any:
        """Does what `action` does, on torch tensors. `distrl export` needs it."""
        return actions

    def reward(self, steps: Arrays) -> Arrays:
        """Changes or adds rewards. The learner calls it once for each batch.

        Args:
            steps: Arrays `[step, ...]`: the rewards, `action`, `terminated`, `truncated`, the columns that
                this connector passes on, and their `next_` forms.

        Returns:
            New values `[step]` for `reward` or `reward/NAME`, including each one in `signals`.
        """
        return {}

    def learn(self, obs: Arrays) -> None:
        """Updates the connector's statistics. The learner calls it once for each batch.

        Args:
            obs: The batch's observations `[step, ...]`, as they come into this connector.
        """

    def state(self) -> Arrays:
        """Returns what the connector has learned, as arrays of finite numbers.

        The state goes into checkpoints. If the connector changes observations or actions, it also goes to
        every actor with the weights.
        """
        return {}

    def load(self, state: Arrays) -> None:
        """Restores what the connector has learned.

        Args:
            state: What `state` has returned.
        """


def overrides(connector: Connector, method: str) -> bool:
    return getattr(type(connector), method) is not getattr(Connector, method)
