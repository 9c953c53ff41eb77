"""Any OpenSpiel game as a turn-based PettingZoo environment, also with chance or hidden information."""

from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv  # type: ignore[import-untyped]

from distrl.core.specs import MASK, Arrays
from distrl.envs.games.openspiel import MAX_MOVES, load
from distrl.envs.games.openspiel_loading import after_chance

OBSERVATION = "observation"


class OpenSpielTurns(AECEnv):  # type: ignore[misc]
    """`position` is OpenSpiel's own state. Further arguments are the game's parameters.

    An observation is the player's information state where the game hides something and has one, since that
    holds all that the player knows. Otherwise it is its observation tensor. The player's number follows,
    one-hot, which many tensors do not show.
    """

    def __init__(self, game: str, max_moves: int = MAX_MOVES, **parameters: Any) -> None:
        super().__init__()
        self.game, self._max_moves = load(game, max_moves, **parameters), max_moves
        kind = self.game.get_type()
        hides = kind.information != kind.Information.PERFECT_INFORMATION
        self._recalls = kind.provides_information_state_tensor and (
            hides or not kind.provides_observation_tensor
        )
        competes = kind.utility in (kind.Utility.ZERO_SUM, kind.Utility.CONSTANT_SUM)
        self.possible_agents = [f"player_{number}" for number in range(self.game.num_players())]
        self.metadata = {
            "name": str(self.game),
            "render_modes": [],
            "is_competitive": competes and len(self.possible_agents) > 1,
            "hides_information": hides,
        }
        self._numbers = {agent: number for number, agent in enumerate(self.possible_agents)}
        sizes = (
            self.game.information_state_tensor_size if self._recalls else self.game.observation_tensor_size
        )
        self._size, self._actions = sizes(), gym.spaces.Discrete(self.game.num_distinct_actions())
        values = gym.spaces.Box(-np.inf, np.inf, (self._size + len(self._numbers),))
        self._observations = gym.spaces.Dict(
            {OBSERVATION: values, MASK: gym.spaces.MultiBinary(int(self._actions.n))}
        )
        self._rng = np.random.default_rng()

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self._observations

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self._actions

    def observe(self, agent: str) -> Arrays:
        return self.observation_of(self.position, self._numbers[agent])

    def observation_of(self, position: Any, player: int) -> Arrays:
        """What a player observes in any of the game's states."""
        values, mask = (
            np.zeros(self._size + len(self._numbers), np.float32),
            np.zeros(self._actions.n, np.int8),
        )
        read = position.information_state_tensor if self._recalls else position.observation_tensor
        values[: self._size], values[self._size + player] = read(player), 1
        mask[position.legal_actions(player)] = 1
        return {OBSERVATION: values, MASK: mask}

    def describe(self, agent: str) -> str:
        """What the player knows, as text. It is empty if the game has no such text."""
        kind, player = self.game.get_type(), self._numbers[agent]
        if not self.metadata["hides_information"]:
            return str(self.position).rstrip()
        if kind.provides_information_state_string:
            return str(self.position.information_state_string(player))
        return str(self.position.observation_string(player)) if kind.provides_observation_string else ""

    def move_name(self, action: int) -> str:
        return str(self.position.action_to_string(action))

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        self.position, self._moves = self.game.new_initial_state(), 0
        self.agents = list(self.possible_agents)
        self._returns = [0.0] * len(self.agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self._skip_agent_selection = None
        self._settle()
        if self.position.is_terminal():  # by chance alone, as after a natural in blackjack
            self.reset()

    def step(self, action: int | None) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        if action not in self.position.legal_actions():
            raise ValueError(f"the action {action} is not legal here")
        self._cumulative_rewards[agent] = 0.0
        self.position.apply_action(action)
        self._moves += 1
        self._settle()

    def _settle(self) -> None:
        """Makes the chance moves, and pays what the returns have gained."""
        before, self._returns = self._returns, after_chance(self.position, self._rng).returns()
        self.rewards = {agent: self._returns[one] - before[one] for agent, one in self._numbers.items()}
        self._accumulate_rewards()
        if self.position.is_terminal():
            self.terminations = dict.fromkeys(self.agents, True)
            return
        self.agent_selection = self.possible_agents[self.position.current_player()]
        if self._moves >= self._max_moves:
            self.truncations = dict.fromkeys(self.agents, True)
