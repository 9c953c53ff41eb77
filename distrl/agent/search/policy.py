"""A trained network's searches, in environments that it does not run itself."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np

from distrl.agent.search.lookahead import Lookahead
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError
from distrl.core.interfaces import Searching
from distrl.core.search import Planner
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games.game import Game
from distrl.envs.masks import find_mask, has_mask_method
from distrl.envs.restoring.snapshots import Snapshots, layers, time_limits
from distrl.envs.results import StepError, scalars
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.exploration.search.settings import MAX_SIMULATIONS


def require_simulations(simulations: Any) -> None:
    if isinstance(simulations, bool) or not (
        isinstance(simulations, int | np.integer) and 0 <= simulations <= MAX_SIMULATIONS
    ):
        raise InputError(f"simulations is {simulations!r}, but should be from 0 to {MAX_SIMULATIONS:,}.")


def inputs_of(parts: AgentSpec, observations: Sequence[Any], masks: Sequence[Any]) -> Arrays:
    """With no observations, only the masks."""
    reader, inputs = parts.reader, {}
    if observations:
        inputs = parts.connectors.observation(reader.observations.listed(observations))
    return inputs | ({MASK: reader.masks.listed(masks)} if reader.masks else {})


class SearchPolicy:
    """Each search starts afresh, since the caller may have done anything with the last advice.

    The caller's environments `may_differ` from those that the config makes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: AgentSpec,
        acting: Searching,
        rng: np.random.Generator,
        may_differ: bool,
    ) -> None:
        self._config, self._spaces, self._may_differ = checkpoint.config, checkpoint.spaces, may_differ
        self._parts, self._acting, self._rng = parts, acting, rng
        self._env: Any = None
        self._tried: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._lookahead: Lookahead | None = None
        self._planner: tuple[int | None, Planner] | None = None  # with its simulations
        self.reset()

    def reset(self) -> None:
        self._steps, self._return, self._expected_reward = 0, 0.0, 0.0

    def advise(
        self, env: Any, observation: Any, info: Any, reward: Any, simulations: int | None, explores: bool
    ) -> Array:
        """The `action` column [1, ...]."""
        lookahead = self._look_into(env)
        if any(isinstance(one, gym.wrappers.OrderEnforcing) and not one.has_reset for one in layers(env)):
            raise InputError("The environment has no state to search from yet. Call env.reset() first.")
        if isinstance(env.unwrapped, Game) and not env.unwrapped.side:
            raise InputError("The game is over, so there is nothing to search. Reset it.")
        is_given = observation is not None
        observation = observation if is_given else lookahead.observation(env)
        try:
            if not isinstance(info, Mapping | None):
                raise StepError("info should be a dict; pass simulations=N by its name")
            reward = None if reward is None else scalars([reward], "a reward")[0]
            masks = [self._mask(env, observation, info)] if self._parts.reader.masks else []
            inputs = inputs_of(self._parts, [] if observation is None else [observation], masks)
        except StepError as error:
            if is_given or info is not None or reward is not None:
                raise InputError(f"The policy cannot search: {error}.") from None
            raise
        if simulations == 0:
            if observation is None:
                raise InputError("With no simulations the network acts alone. Give it the observation.")
            return (self._acting.explore if explores else self._acting.exploit)(inputs)["action"]
        if self._tried.get(id(env)) is not env:
            lookahead.require_fair(env, self._acting)
            self._tried[id(env)] = env
        if self._planner is None or self._planner[0] != simulations:
            self._planner = simulations, self._acting.planner(lookahead, 1, simulations)
        plan = self._planner[1].plan([env], inputs, self._so_far(env, reward), explores)
        self._steps, self._expected_reward = self._steps + 1, float(plan.reward[0])
        return plan.columns["action"]

    def close(self) -> None:
        if self._lookahead:
            self._lookahead.close()
        self._env = self._lookahead = self._planner = None

    def _look_into(self, env: Any) -> Lookahead:
        if self._lookahead is None or env is not self._env:
            if not isinstance(env, gym.Env):
                raise InputError(f"policy.search takes the environment itself, not {type(env).__name__}.")
            if not self._spaces.fit(found := describe_env(env)):
                raise InputError(
                    f"The policy was trained on {self._spaces}, but this environment has {found}."
                )
            self.close()
            config = self._config
            snapshots = Snapshots(None if self._may_differ else EnvSource(config.env, config.env_args).single)
            self._lookahead = Lookahead(self._parts, snapshots, env, self._rng)
            self._env = env
        return self._lookahead

    def _mask(self, env: Any, observation: Any, info: Any) -> Any:
        source = self._parts.reader.mask_source
        if isinstance({"observation": observation, "info": info}.get(source), Mapping):
            return find_mask(source, env, observation, info)
        if has_mask_method(env):
            return find_mask("method", env, None, None)
        raise InputError(
            f"The legal actions are in the {source}, which the environment does not keep. Call "
            "policy.search(env, observation, info)."
        )

    def _so_far(self, env: Any, reward: Any) -> Array:
        """A time limit knows the episode's age better than a count of calls does."""
        self._steps = next((int(one._elapsed_steps or 0) for one in time_limits(env)), self._steps)
        paid = self._expected_reward if reward is None else float(reward)
        self._return = self._return + paid if self._steps else 0.0
        return np.array([[self._steps, self._return]], float)
