"""Episodes on several copies of an environment at once, so that one call of the policy serves them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distrl.agent.policy import Policy
from distrl.checkpoint.file import Checkpoint
from distrl.core import heartbeat
from distrl.envs.masks import find_mask
from distrl.envs.results import StepError, checked_start, transposed_steps


def for_copies(checkpoint: Checkpoint, copies: int) -> Checkpoint:
    """Its policy takes each copy for an agent, and so remembers each one's episode."""
    agents = tuple(map(str, range(copies)))
    return replace(checkpoint, spaces=checkpoint.spaces.model_copy(update={"agents": agents}))


def play_side_by_side(
    envs: Sequence[Any], policy: Policy, seeds: range, max_steps: int, asks_for_masks: bool
) -> list[tuple[float, int, bool]]:
    """Each episode's return and length, and whether it was capped. There is a copy for each seed."""
    starts = [checked_start(env.reset(seed=seed)) for env, seed in zip(envs, seeds, strict=False)]
    seen = {copy: (observation, info, 0.0) for copy, (observation, info) in enumerate(starts)}
    returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
    policy.reset()
    for length in range(1, max_steps + 1):
        heartbeat.beat()
        copies = list(seen)
        actions = policy.act(
            {copy: observation for copy, (observation, _, _) in seen.items()},
            {copy: info or {} for copy, (_, info, _) in seen.items()},
            reward={copy: reward for copy, (_, _, reward) in seen.items()},
            action_mask={
                copy: find_mask("method", envs[copy], None, None) for copy in copies if asks_for_masks
            },
        )
        results = [envs[copy].step(actions[copy]) for copy in copies]
        observations, rewards, terminated, truncated, infos = transposed_steps(results)
        returns[copies] += rewards
        lengths[copies] = length
        if not np.isfinite(returns).all():
            raise StepError("a reward is NaN or infinite")
        steps = zip(
            copies, terminated | truncated, zip(observations, infos, rewards, strict=True), strict=True
        )
        if not (seen := {copy: step for copy, has_ended, step in steps if not has_ended}):
            break
    return [(returns[copy], lengths[copy], copy in seen) for copy in range(len(seeds))]
