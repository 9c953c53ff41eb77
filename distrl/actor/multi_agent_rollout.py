"""The rollout for agents that have several policies, take turns, or play against past versions."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from distrl.actor.batches import ONE_CORE, Host, require_same_spaces
from distrl.actor.policy_steps import PolicySteps
from distrl.actor.rollout import BaseRollout, Rollout
from distrl.actor.seating import Seating, Seats
from distrl.agent.layout import acts_in_lockstep
from distrl.agent.players import actions_of
from distrl.agent.scripted import Player
from distrl.config.policies import policy_specs
from distrl.config.schema import Config
from distrl.core.errors import blame_environment
from distrl.core.fragment import Fragment, of_policies
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces
from distrl.core.specs import ALL, Array
from distrl.envs.calls import EnvCall
from distrl.envs.groups import AgentStep, Turn, open_group
from distrl.envs.results import StepError
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.telemetry.stopwatch import Stopwatch

_MOVES_PER_ROW = 4  # for each agent; after that a fragment ends, also if the trained agents hardly ever move


class MultiAgentRollout(BaseRollout):
    """In each round, every player acts once for all its agents that are due, and their environments step.

    An environment pauses when one of its agents has filled its rows, and the fragment ends when all have
    paused. A step that is still waiting for its agent's next turn goes into the next fragment.
    """

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        first_seed: int,
        stopwatch: Stopwatch,
        position: float,
        actor_index: int,
    ) -> None:
        super().__init__(config.env, stopwatch)
        self._first_seed, self._takes_turns = first_seed, spaces.takes_turns
        policies, source, count = policy_specs(config, spaces), EnvSource.of(config), config.envs_per_actor
        trained = [one for one in policies if one.settings.is_trained]
        is_central = any(one.config.central_critic for one in trained)
        central = (spaces.central.source, spaces.central.size) if is_central and spaces.central else None
        try:
            with blame_environment(self._name):
                indices = range(actor_index * count, (actor_index + 1) * count)
                envs = [self._resources.enter_context(closing(source.single(index))) for index in indices]
                require_same_spaces(config, spaces, describe_env(envs[0], config.observation_keys))
            self._groups = [open_group(env, central) for env in envs]
            # The second number keeps these streams apart from that of the environment with the same seed.
            rng, *rngs = np.random.default_rng([first_seed, 1]).spawn(1 + len(trained))
            self._trained = [
                PolicySteps(one, self._groups, own, position) for one, own in zip(trained, rngs, strict=True)
            ]
            self._seating = Seating(
                config, spaces, policies, {one.policy.name: one for one in self._trained}, rng
            )
        except BaseException:
            self.close()
            raise
        self._max_rounds = _MOVES_PER_ROW * len(spaces.agents) * self._trained[0].rows
        self._must_reset = True  # once the first parameters are here, which decide the seats

    def load(self, parameters: Parameters) -> None:
        if parameters.version != self._version:
            weights = parameters.weights.named()
            for steps in self._trained:
                own = steps.policy.own_arrays
                steps.load(own(weights), own(parameters.statistics), parameters.version)
            self._seating.load(parameters)
            self._version = parameters.version

    def _call(self, call: EnvCall) -> None:
        for group in self._groups:
            call.apply(group.env)

    def _reset(self) -> None:
        for steps in self._trained:
            steps.forget(ALL)
        for number, group in enumerate(self._groups):
            group.reset(self._first_seed + number)
        self._seats: list[Seats] = [self._seating.draw() for _ in self._groups]
        self._counted: list[dict[Any, float]] = [{} for _ in self._groups]  # of each agent's earlier episodes
        self._due: list[list[tuple[Player, Turn]]] = [[] for _ in self._groups]
        self._see(range(len(self._groups)))

    def _collect(self, empty: Callable[..., Array]) -> Fragment:
        for steps in self._trained:
            steps.start(empty)
        for _ in range(self._max_rounds):
            is_paused = np.logical_or.reduce([steps.is_full for steps in self._trained])
            if not (running := np.flatnonzero(~is_paused).tolist()):
                break
            actions = actions_of(self._due_in(running), len(self._groups))
            self._stopwatch.lap("policy")
            self._step(running, actions)
            self._see(running)
            self._stopwatch.lap("env")
        parts = {steps.policy.name: Fragment(self._version, steps.finish()) for steps in self._trained}
        whole = of_policies(parts) if self._trained[0].policy.prefix else next(iter(parts.values()))
        return replace(whole, tallies=self._seating.take_tallies())

    def _due_in(self, numbers: Iterable[int]) -> dict[Player, list[Turn]]:
        due: dict[Player, list[Turn]] = defaultdict(list)
        for number in numbers:
            for player, turn in self._due[number]:
                due[player].append(turn)
        return due

    def _step(self, numbers: list[int], actions: list[dict[Any, Any]]) -> None:
        """Steps the environments, stores the steps that have ended, and resets those that are over."""
        ended: dict[Player, list[tuple[int, Any, AgentStep]]] = defaultdict(list)
        for number in numbers:
            group, seats = self._groups[number], self._seats[number]
            for agent, step in group.step(actions[number]).items():
                ended[seats.players[str(agent)]].append((number, agent, step))
                if step.terminated or step.truncated:
                    counted, total = self._counted[number], group.returns[agent]
                    self._seating.note_return(seats, str(agent), total - counted.get(agent, 0.0))
                    counted[agent] = total
        for steps in self._trained:
            if steps in ended:
                steps.end(ended[steps], self.info, self.final_info)
            if not self._takes_turns:
                steps.skip_idle()
        for number in numbers:
            if not (group := self._groups[number]).observations:
                self._seating.note_result(self._seats[number], group.returns)
                group.reset()
                self._seats[number], self._counted[number] = self._seating.draw(), {}

    def _see(self, numbers: Iterable[int]) -> None:
        """Notes who is due in these environments, and shows the trained policies their observations."""
        for number in numbers:
            players, turns = self._seats[number].players, self._groups[number].turns(number)
            try:
                self._due[number] = [(players[str(turn.agent)], turn) for turn in turns]
            except KeyError as error:
                raise StepError(f"the agent {error} is not in `possible_agents`") from None
        due = self._due_in(numbers)
        for steps in self._trained:
            if steps in due:
                steps.see(due[steps])


def open_rollout(
    config: Config,
    spaces: Spaces,
    first_seed: int,
    stopwatch: Stopwatch,
    position: float = 0.0,
    actor_index: int = 0,
    host: Host = ONE_CORE,
) -> BaseRollout:
    """The rollout that suits a run, in NumPy arrays."""
    if acts_in_lockstep(config, spaces):
        return Rollout(config, spaces, first_seed, stopwatch, position, actor_index, host)
    return MultiAgentRollout(config, spaces, first_seed, stopwatch, position, actor_index)
