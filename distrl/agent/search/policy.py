"""`policy.search`: a trained network's search in an environment that the caller steps."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np

from distrl.agent.search.lookahead import Lookahead
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import InputError
from distrl.core.interfaces import SearchingProtocol
from distrl.core.search import NO_NODE, Plan, Planner
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.games.game import Game
from distrl.envs.masks import find_mask, has_mask_method
from distrl.envs.results import StepError, scalars
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.mcts.restoring.snapshots import Snapshots, layers, time_limits
from distrl.mcts.settings import MAX_SIMULATIONS


def require_simulations(simulations: Any) -> None:
    if isinstance(simulations, bool) or not (
        isinstance(simulations, int | np.integer) and 0 <= simulations <= MAX_SIMULATIONS
    ):
        raise InputError(f"simulations is {simulations!r}, but should be from 0 to {MAX_SIMULATIONS:,}.")


def network_inputs(agent: AgentSpec, observations: Sequence[Any], masks: Sequence[Any]) -> Arrays:
    """A batch of inputs from raw observations and masks. Without observations it holds only the masks."""
    reader, inputs = agent.reader, {}
    if observations:
        inputs = agent.connectors.observation(reader.observations.listed(observations))
    return inputs | ({MASK: reader.masks.listed(masks)} if reader.masks else {})


class SearchPolicy:
    """Each search starts with an empty tree, because the caller may not have taken the last action.

    `may_differ` says that the caller's environment may not be the one that the config makes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        agent: AgentSpec,
        acting: SearchingProtocol,
        rng: np.random.Generator,
        may_differ: bool,
    ) -> None:
        config, self._spaces = checkpoint.config, checkpoint.spaces
        self._config, self._may_differ = config, may_differ
        self._agent, self._acting, self._rng = agent, acting, rng
        reads_return = bool(config.algorithm_settings.ranked_rewards) or not config.network.shared
        # Where training saw rewards only at the ends of episodes, the return so far is zero.
        self._needs_return = reads_return and not self._spaces.is_game and acting.has_intermediate_rewards
        self._env: Any = None
        self._checked: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._lookahead: Lookahead | None = None
        self._planner: tuple[int | None, Planner] | None = None  # and the simulations that it was built for
        self.reset()

    def reset(self) -> None:
        self._steps, self._return = -1, 0.0  # at the last call
        self._plan: Plan | None = None  # of that call

    def search(
        self, env: Any, observation: Any, info: Any, reward: Any, simulations: int | None, explores: bool
    ) -> Array:
        """Searches from the current state of `env`, and returns the `action` column [1, ...]."""
        lookahead = self._lookahead_for(env)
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
            masks = [self._mask(env, observation, info)] if self._agent.reader.masks else []
            inputs = network_inputs(self._agent, [] if observation is None else [observation], masks)
        except StepError as error:
            if is_given or info is not None or reward is not None:
                raise InputError(f"The policy cannot search: {error}.") from None
            raise
        if simulations == 0 and observation is None:
            raise InputError("With no simulations the network acts alone. Give it the observation.")
        steps, return_so_far = self._episode_so_far(env, reward, observation, inputs)
        if simulations == 0:
            self._steps, self._return, self._plan = steps, return_so_far, None  # a later call may search
            return (self._acting.explore if explores else self._acting.exploit)(inputs)["action"]
        if self._needs_return and np.isnan(return_so_far):
            raise InputError(
                "This search needs the episode's return so far, and cannot tell the reward of each step. "
                "Call policy.reset() when an episode starts, and then at every step policy.search(env, "
                "observation, info, reward=reward), where reward is the total reward since the last call."
            )
        if self._checked.get(id(env)) is not env:
            lookahead.check(env, self._acting)
            self._checked[id(env)] = env
        if self._planner is None or self._planner[0] != simulations:
            self._planner = simulations, self._acting.planner(lookahead, 1, simulations)
        self._plan = self._planner[1].plan([env], inputs, np.nan_to_num([[steps, return_so_far]]), explores)
        self._steps, self._return = steps, return_so_far
        return self._plan.columns["action"]

    def close(self) -> None:
        if self._lookahead:
            self._lookahead.close()
        self._env = self._lookahead = self._planner = self._plan = None

    def _lookahead_for(self, env: Any) -> Lookahead:
        if self._lookahead is None or env is not self._env:
            if not isinstance(env, gym.Env):
                raise InputError(f"policy.search takes the environment itself, not {type(env).__name__}.")
            if not self._spaces.fit(found := describe_env(env, self._config.observation_keys)):
                raise InputError(
                    f"The policy was trained on {self._spaces}, but this environment has {found}."
                )
            self.close()
            config = self._config
            snapshots = Snapshots(None if self._may_differ else EnvSource.of(config).single)
            self._lookahead = Lookahead(self._agent, snapshots, env, self._rng)
            self._env = env
        return self._lookahead

    def _mask(self, env: Any, observation: Any, info: Any) -> Any:
        source = self._agent.reader.mask_source
        if isinstance({"observation": observation, "info": info}.get(source), Mapping):
            return find_mask(source, env, observation, info)
        if has_mask_method(env):
            return find_mask("method", env, None, None)
        raise InputError(
            f"The legal actions are in the {source}, which the environment does not keep. Call "
            "policy.search(env, observation, info)."
        )

    def _episode_so_far(self, env: Any, reward: Any, observation: Any, inputs: Arrays) -> tuple[int, float]:
        """The episode's steps, and its return, which is NaN if that is unknown."""
        # A time limit knows the episode's age better than a count of calls does.
        steps = next((int(one._elapsed_steps or 0) for one in time_limits(env)), self._steps + 1)
        if steps in (0, self._steps):
            return steps, self._return if steps else 0.0
        if reward is None:
            # A wrapper outside the time limit may repeat each action, so only an observation can tell.
            may_follow = steps == self._steps + 1 or observation is not None
            reward = self._predicted_reward(observation, inputs) if may_follow else np.nan
        return steps, self._return + float(reward)

    def _predicted_reward(self, observation: Any, inputs: Arrays) -> float:
        """The reward that the last search expected. NaN if steps are random or another action was taken."""
        plan, lookahead = self._plan, self._lookahead
        if not (self._needs_return and plan and lookahead) or lookahead.is_random or plan.node[0] == NO_NODE:
            return np.nan
        if observation is not None:
            obs = self._agent.reader.observations.listed([observation])
            if not lookahead.predicted(plan.node, obs, inputs.get(MASK))[0]:
                return np.nan
        return float(plan.reward[0])
