"""The loops that play a policy's episodes: alone, in copies of an environment, or as several agents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distrl.agent.policy import Policy
from distrl.core import heartbeat
from distrl.envs.agents import AgentGroup
from distrl.envs.masks import find_mask
from distrl.envs.results import StepError, checked_reset, transposed_steps
from distrl.evaluation.recording_policy import RecordingPolicy
from distrl.evaluation.video import Camera


class PlayedEpisode(NamedTuple):
    episode_return: float
    length: int
    is_capped: bool  # it had not ended after `max_steps`


@dataclass(frozen=True)
class EpisodeRunner:
    """Several `envs` are copies that play at once, and the policy then takes each for an agent."""

    envs: Sequence[Any]
    policy: Policy
    is_multi_agent: bool
    has_mask_method: bool
    searches: bool
    simulations: int | None
    camera: Camera | None

    def play(self, seeds: Sequence[int], max_steps: int) -> list[PlayedEpisode]:
        """Plays an episode for each seed, of which there are at most as many as `envs`."""
        self.policy.reset()
        if len(self.envs) > 1:
            return self._play_copies(seeds, max_steps)
        play_one = self._play_multi_agent if self.is_multi_agent else self._play_single
        return [play_one(seeds[0], max_steps)]

    def _play_single(self, seed: int, max_steps: int) -> PlayedEpisode:
        env, policy = self.envs[0], self.policy
        observation, info = checked_reset(env.reset(seed=seed))
        self._capture()
        total = reward = 0.0
        for length in range(1, max_steps + 1):
            heartbeat.beat()
            if self.searches:
                action = policy.search(
                    env, observation, info or {}, reward=reward, simulations=self.simulations
                )
            else:
                action = policy.act(observation, info or {}, reward=reward, action_mask=self._mask(env))
            results = [env.step(action)]
            (observation,), (reward,), terminated, truncated, (info,) = transposed_steps(results)
            total = _finite(total + reward)
            self._capture(results, length == max_steps)
            if terminated or truncated:
                return PlayedEpisode(total, length, False)
        return PlayedEpisode(total, max_steps, True)

    def _play_copies(self, seeds: Sequence[int], max_steps: int) -> list[PlayedEpisode]:
        starts = [checked_reset(env.reset(seed=seed)) for env, seed in zip(self.envs, seeds, strict=False)]
        running = {copy: (observation, info or {}, 0.0) for copy, (observation, info) in enumerate(starts)}
        returns, lengths = [0.0] * len(seeds), [0] * len(seeds)
        for length in range(1, max_steps + 1):
            heartbeat.beat()
            observations, infos, rewards = (
                {copy: last[i] for copy, last in running.items()} for i in range(3)
            )
            masks = {copy: self._mask(self.envs[copy]) for copy in running}
            actions = self.policy.act(observations, infos, reward=rewards, action_mask=masks)
            results = [self.envs[copy].step(action) for copy, action in actions.items()]
            steps, running = zip(actions, *transposed_steps(results), strict=True), {}
            for copy, observation, reward, terminated, truncated, info in steps:
                returns[copy], lengths[copy] = _finite(returns[copy] + reward), length
                if not (terminated or truncated):
                    running[copy] = observation, info or {}, reward
            if not running:
                break
        return [PlayedEpisode(returns[copy], lengths[copy], copy in running) for copy in range(len(seeds))]

    def _play_multi_agent(self, seed: int, max_steps: int) -> PlayedEpisode:
        """The return is the mean over the agents' episodes, as in training."""
        group = AgentGroup(self.envs[0])
        group.reset(seed)
        self._capture()
        total, agent_episodes, length = 0.0, 0, 0
        last_rewards: dict[Any, float] = {}  # of the agents whose episodes go on
        while group.observations and length < max_steps:
            heartbeat.beat()
            agent_episodes += len(group.observations.keys() - last_rewards.keys())
            steps = group.step(self.policy.act(group.observations, group.infos, reward=last_rewards))
            _, rewards, terminated, truncated, _ = transposed_steps(results := list(steps.values()))
            total, length, last_rewards = _finite(total + rewards.sum()), length + 1, {}
            self._capture(results, length == max_steps)
            for agent, reward, has_ended in zip(steps, rewards, terminated | truncated, strict=True):
                if has_ended:
                    self.policy.reset(agent)
                else:
                    last_rewards[agent] = reward
        return PlayedEpisode(total / agent_episodes, length, bool(group.observations))

    def _mask(self, env: Any) -> Any:
        return find_mask("method", env, None, None) if self.has_mask_method else None

    def _capture(self, results: Sequence[Any] = (), is_capped: bool = False) -> None:
        """Films and records what a step returned. A reset has no `results`."""
        if self.camera:
            self.camera.capture()
        if results and isinstance(self.policy, RecordingPolicy):
            self.policy.note_steps(results, is_capped)


def _finite(total: float) -> float:
    if not math.isfinite(total):
        raise StepError("a reward is NaN or infinite")
    return float(total)
