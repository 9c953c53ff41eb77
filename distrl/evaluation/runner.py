"""The loops that play a policy's episodes: alone, in copies of an environment, or as several agents."""

import logging
import random
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.agent.given_steps import GivenSteps
from distrl.core import heartbeat
from distrl.core.errors import DistrlError
from distrl.envs.groups import open_group
from distrl.envs.masks import find_mask
from distrl.envs.results import checked_reset, transposed_steps
from distrl.envs.seeding import generators_restored, seeded
from distrl.evaluation.evaluated_policy import EvaluatedPolicies, EvaluatedPolicy
from distrl.evaluation.recording_policy import RecordingPolicy
from distrl.evaluation.result import EpisodeTotals, PlayedEpisode
from distrl.evaluation.video import Camera

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EpisodeRunner:
    envs: list[Any]  # it starts with one, and adds copies as it needs them
    open_copy: Callable[[], Any]
    policy: EvaluatedPolicy | EvaluatedPolicies
    trained_agents: Collection[str]  # whose returns make the mean; empty if the environment has no agents
    has_mask_method: bool
    searches: bool
    simulations: int | None
    camera: Camera | None

    def play(
        self, seeds: range, max_steps: int, copies: int = 1, checks_seeding: bool = False
    ) -> list[PlayedEpisode]:
        """Plays an episode for each seed, up to `copies` at once. Each is as it would be alone.

        Episodes that draw from the global generators would take each other's numbers, so they are played
        again in turn. If it `checks_seeding`, there are copies only once an episode has drawn from the
        generator that `reset` seeds: those of an environment that goes through a list would all be the same.
        """
        played: list[PlayedEpisode] = []
        while len(played) < len(seeds):
            some = seeds[len(played) :][: 1 if checks_seeding and not played else copies]
            if not self._open_copies(some):
                copies = len(self.envs)
                continue
            with seeded(some.start):
                before = copies > 1 and _next_global_numbers()
                episodes = self._play_round(some, max_steps)
                if copies > 1 and before != _next_global_numbers():
                    copies = 1
                    if len(some) > 1:
                        continue
            if checks_seeding and copies > 1 and not played and not _has_drawn(self.envs[0], some.start):
                copies = 1
            played += episodes
            if isinstance(self.policy, RecordingPolicy):
                self.policy.save(some.start)
        return played

    def _open_copies(self, seeds: range) -> bool:
        """False if there cannot be one for each seed, as with `lambda: env` or a fixed port."""
        try:
            while len(self.envs) < len(seeds):
                with seeded(seeds[len(self.envs)]):
                    self.envs.append(self.open_copy())
        except DistrlError as error:
            log.debug("The evaluation goes on with %d environments. %s", len(self.envs), error)
        return len(self.envs) >= len(seeds)

    def _play_round(self, seeds: range, max_steps: int) -> list[PlayedEpisode]:
        with generators_restored():  # these numbers are the environment's
            self.policy.begin(seeds)
        if self.trained_agents:
            return [self._play_multi_agent(seeds.start, max_steps)]
        starts = [checked_reset(env.reset(seed=seed)) for env, seed in zip(self.envs, seeds, strict=False)]
        self._capture()
        running = {copy: (observation, info or {}, 0.0) for copy, (observation, info) in enumerate(starts)}
        totals = [EpisodeTotals() for _ in seeds]
        for length in range(1, max_steps + 1):
            heartbeat.beat()
            copies, actions = list(running), self._actions(running)
            results = [self.envs[copy].step(action) for copy, action in zip(copies, actions, strict=True)]
            steps, running = zip(copies, *transposed_steps(results), strict=True), {}
            for copy, observation, reward, terminated, truncated, info in steps:
                totals[copy].add(reward, info, terminated or truncated or length == max_steps)
                totals[copy].length = length
                if not (terminated or truncated):
                    running[copy] = observation, info or {}, reward
            self._capture(results, length == max_steps)
            if not running:
                break
        return [one.played(copy in running) for copy, one in enumerate(totals)]

    def _actions(self, running: dict[int, tuple[Any, Any, float]]) -> list[Any]:
        assert isinstance(self.policy, EvaluatedPolicy)
        observations, infos, rewards = zip(*running.values(), strict=True)
        if self.searches:
            given = self.envs[0], observations[0], infos[0]
            return [self.policy.search(*given, reward=rewards[0], simulations=self.simulations)]
        masks = [self._mask(self.envs[copy]) for copy in running]
        return self.policy.act_in(list(running), GivenSteps(observations, infos, rewards, masks))

    def _play_multi_agent(self, seed: int, max_steps: int) -> PlayedEpisode:
        group, totals = open_group(self.envs[0]), EpisodeTotals()
        group.reset(seed)
        self._capture()
        for_scripts = {"env": group.env} if isinstance(self.policy, EvaluatedPolicies) else {}
        running: dict[Any, float] = {}  # the returns of the agents' episodes that are under way
        returns: list[tuple[str, float]] = []

        def add(agent: Any, reward: float, info: Any, is_last: bool) -> None:
            running[agent] += reward
            if str(agent) in self.trained_agents:
                totals.add(reward, info, is_last)
            if is_last:
                returns.append((str(agent), running.pop(agent)))

        while group.observations and totals.length < max_steps:
            heartbeat.beat()
            rewards = {turn.agent: turn.reward for turn in group.turns()}
            running |= dict.fromkeys(rewards.keys() - running.keys(), 0.0)
            steps = group.step(
                self.policy.act(group.observations, group.infos, reward=rewards, **for_scripts)
            )
            totals.length, results = totals.length + 1, list(steps.values())
            if results:
                _, _, terminated, truncated, _ = transposed_steps(results)
                for (agent, step), has_ended in zip(steps.items(), terminated | truncated, strict=True):
                    add(agent, step.reward, step.info, has_ended or totals.length == max_steps)
                    if has_ended:
                        self.policy.reset(agent)
            self._capture(results, totals.length == max_steps)
        for agent in list(running):  # the cap came before its next turn
            add(agent, 0.0, {}, True)
        return totals.played(bool(group.observations), returns)

    def _mask(self, env: Any) -> Any:
        return find_mask("method", env, None, None) if self.has_mask_method else None

    def _capture(self, results: Sequence[Any] = (), is_capped: bool = False) -> None:
        """Films and records what a step returned. A reset has no `results`."""
        if self.camera:
            self.camera.capture()
        if results and isinstance(self.policy, RecordingPolicy):
            self.policy.note_steps(results, is_capped)


def _next_global_numbers() -> list[float]:
    """They change when anything draws from a generator that `seeded` controls, or seeds one."""
    with generators_restored():
        numbers = [random.random(), random.Random().random(), np.random.randn(), np.random.random()]
        return numbers + ([torch.rand(()).item()] if (torch := sys.modules.get("torch")) else [])


def _has_drawn(env: gym.Env[Any, Any], seed: int) -> bool:
    fresh, core = gym.utils.seeding.np_random(seed)[0], env.unwrapped
    is_seeded = getattr(core, "_np_random_seed", None) == seed  # the public names would make a generator
    return is_seeded and core.np_random.bit_generator.state != fresh.bit_generator.state
