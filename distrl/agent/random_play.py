"""Lets an environment's agents play at random before a run starts, to see what it returns."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from distrl.agent.scripted import RandomPlayer
from distrl.core.errors import DistrlError, blame_environment
from distrl.envs.groups import AgentGroup, AgentStep, open_group
from distrl.envs.probe import Probe
from distrl.envs.seeding import seeded
from distrl.envs.source import EnvSource

_MAX_STEPS, _MAX_SECONDS = 2000, 3.0
_DECISIVE_EPISODES = 20


def random_play(env: Any, probe: Probe) -> Iterator[tuple[AgentGroup, dict[Any, AgentStep]]]:
    """Yields the group and the steps that have ended, after each of a limited number of moves."""
    rng, group, players = np.random.default_rng(0), open_group(env), {}
    for spaces in probe.spaces.by_kind():
        for agent in spaces.agents:
            own = probe.of_agents([agent])
            players[agent] = RandomPlayer(own.spaces, next(iter(own.mask_sources), "none"), rng)
    seeds, deadline = itertools.count(), time.monotonic() + _MAX_SECONDS
    for _ in range(_MAX_STEPS):
        if not group.observations:
            group.reset(next(seeds))
        yield group, group.step({one.agent: players[str(one.agent)]([one])[0] for one in group.turns()})
        if time.monotonic() > deadline:
            return


def is_competitive(source: EnvSource, probe: Probe) -> bool:
    """Whether what one agent wins, the others lose. The environment's `metadata` may say so.

    Otherwise the returns of random play must sum to zero. Where those are all zero, as they mostly are in
    chess, two agents that take turns are taken for opponents.
    """
    spaces, decisive = probe.spaces, 0
    if spaces.is_game or len(spaces.agents) < 2:
        return spaces.is_game
    if (declared := probe.metadata.get("is_competitive")) is not None:
        return bool(declared)
    # An actor will report an error, if the policy's own actions meet it too.
    with seeded(0), suppress(DistrlError), blame_environment(source.name), closing(source.single()) as env:
        for group, _ in random_play(env, probe):
            if spaces.takes_turns and group.observations:  # some agents have yet to collect their rewards
                continue
            returns = group.returns.values()
            if abs(math.fsum(returns)) > 1e-6 * math.fsum(map(abs, returns)):
                return False
            if (decisive := decisive + any(returns)) >= _DECISIVE_EPISODES:
                break
    return decisive > 0 or (spaces.takes_turns and len(spaces.agents) == 2)
