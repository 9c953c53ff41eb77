"""Checks, before a run starts, that its environment can be searched."""

from contextlib import closing

from distrl.agent.search.lookahead import check_environment, require_bare_game
from distrl.agent.search.players import find_opponent
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core.errors import blame_environment
from distrl.core.jit import require_numba
from distrl.core.spaces import Spaces
from distrl.envs.source import EnvSource


def try_search(config: Config, spaces: Spaces) -> None:
    require_numba()
    source = EnvSource(config.env, config.env_args)
    with blame_environment(config.env):
        if spaces.is_game:
            with closing(source.single()) as env:
                find_opponent(config.eval_opponent or "random", require_bare_game(env))
        else:
            check_environment(config.env, AgentSpec(config, spaces, 1), source.single)
