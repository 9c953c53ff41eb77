"""Tries, before a run starts, whether its environment can be searched."""

from contextlib import closing
from typing import Any

import numpy as np

from distrl.agent.search.lookahead import require_bare_game
from distrl.agent.search.players import find_opponent
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core.faults import blame_environment
from distrl.core.kernels import require_numba
from distrl.core.search import JointActions, random_legal
from distrl.core.spaces import Spaces
from distrl.core.specs import Array
from distrl.envs.restoring.trial import require_restorable
from distrl.envs.results import unbatched
from distrl.envs.source import EnvSource


def try_search(config: Config, spaces: Spaces) -> None:
    require_numba()
    source, parts = EnvSource(config.env, config.env_args), AgentSpec(config, spaces, 1)
    joint, rng = JointActions(spaces.layout), np.random.default_rng(0)

    def choose(mask: Array | None) -> Any:
        action = joint.split(random_legal(joint.legal(mask, 1), rng))
        return next(iter(unbatched(parts.action_connectors.action(action))))

    with blame_environment(config.env):
        if spaces.is_game:
            with closing(source.single()) as env:
                find_opponent(config.eval_opponent or "random", require_bare_game(env))
        else:
            require_restorable(source, parts.reader, choose)
