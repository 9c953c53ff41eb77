"""Shows a person what their agent observes in a game, and names its moves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import policy_specs
from distrl.core.errors import InputError
from distrl.core.spaces import DiscreteActions
from distrl.core.specs import MASK, PLAYERS
from distrl.envs.groups import Turn
from distrl.envs.masks import find_mask

_MARKS = np.array([*".XO"])  # an empty cell, then the first two planes


class PlayerView:
    """An environment may have `describe(agent)` and `move_name(action)`. Its `render` may show secrets."""

    def __init__(self, checkpoint: Checkpoint, env: Any) -> None:
        self._game, self._name, spaces = env.unwrapped, checkpoint.config.env, checkpoint.spaces
        self._is_game, policies = spaces.is_game, policy_specs(checkpoint.config, spaces)
        self._policies = {agent: one for one in policies for agent in one.spaces.agents or PLAYERS}
        acts_at_once = not (spaces.is_game or spaces.takes_turns)
        self.hides_information = acts_at_once or bool(getattr(env, "metadata", {}).get("hides_information"))

    def require_playable(self, agents: Sequence[str]) -> None:
        if not all(isinstance(self._policies[one].spaces.action, DiscreteActions) for one in agents):
            raise InputError(f"A move in '{self._name}' is not one choice from a list. Use `distrl eval`.")

    def legal_moves(self, turn: Turn) -> list[int]:
        policy = self._policies[str(turn.agent)]
        actions = policy.spaces.action
        assert isinstance(actions, DiscreteActions)
        mask = np.ones(actions.size)
        if (source := policy.config.action_mask) != "none":
            mask = find_mask(source, turn.env, turn.observation, turn.info)
        return [actions.start + int(one) for one in np.flatnonzero(mask)]

    def move_name(self, action: int) -> str:
        return str(getattr(self._game, "move_name", str)(action))

    def text(self, agent: Any, observation: Any) -> str:
        if self._is_game:
            return str(self._game.render())
        return (hasattr(self._game, "describe") and self._game.describe(agent)) or _as_text(observation)


def _as_text(observation: Any) -> str:
    """Two planes of flags are drawn as a board, as in PettingZoo's games, where the first is the player's."""
    if isinstance(observation, Mapping):
        shown = {key: _as_text(one) for key, one in observation.items() if key != MASK}
        return "\n".join(f"{key}: {text}" if len(shown) > 1 else text for key, text in shown.items())
    values = np.asarray(observation)
    if (
        values.ndim == 3
        and values.shape[2] == 2
        and np.isin(values, (0, 1)).all()
        and values.sum(2).max() <= 1
    ):
        return "\n".join(map(" ".join, _MARKS[values.astype(int) @ [1, 2]].tolist()))
    return np.array2string(values, precision=3, suppress_small=True)
