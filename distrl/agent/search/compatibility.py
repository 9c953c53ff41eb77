"""Refuses the config keys that a simulated step cannot follow."""

from collections.abc import Sequence

from distrl.config.schema import Config
from distrl.connectors.connector import overrides
from distrl.connectors.pipeline import Pipeline
from distrl.connectors.views import Views
from distrl.core.errors import InputError
from distrl.core.spaces import Spaces

_WRAPPER = "Do that in a Gymnasium wrapper, which is copied along with the environment."


def require_searchable(config: Config, spaces: Spaces, views: Views, pipelines: Sequence[Pipeline]) -> None:
    name = config.algorithm
    if spaces.agents:
        raise InputError(f"{name} cannot search for agents that act at the same time. Use algorithm=ppo.")
    if views.bound or config.network.memory or any(pipeline.carries for pipeline in pipelines):
        raise InputError(
            f"{name} evaluates each state alone, so it takes no views, no network.memory and no connector "
            f"that remembers. {_WRAPPER}"
        )
    if config.rewards or any(overrides(connector, "reward") for connector in pipelines[0]):
        raise InputError(
            f"{name} plans with the environment's own reward, of any scale, so it takes no `rewards` and no "
            f"connector that changes them. {_WRAPPER}"
        )
    if spaces.is_game and (config.action_mask != "observation" or config.action_connectors):
        raise InputError("A game sets its own moves. Remove action_mask and action_connectors.")
    if spaces.is_game and config.stop_return is not None:
        raise InputError("A return against itself says nothing of a player's strength. Remove stop_return.")
