"""The sides of a match: a run's policies, random moves, a script, or a search with random rollouts."""

import os
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from distrl.agent.players import players_of
from distrl.agent.scripted import RANDOM, Player, RandomPlayer, ScriptedPlayer, find_script
from distrl.agent.search.lookahead import require_bare_game
from distrl.agent.search.players import rollout_player, trained_player
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.directory import checkpoint_at
from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import policy_specs
from distrl.core.consent import CODE_NAME
from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.core.specs import PLAYERS
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.mcts.settings import MAX_SIMULATIONS

# A trained policy, a script, the simulations of a rollout search, or `RANDOM_PLAY`.
Opponent = Checkpoint | Callable[..., Any] | int

RANDOM_PLAY = 0
_ROLLOUT_SIMULATIONS = 1000


def find_opponent(name: str, env: Any, spaces: Spaces) -> Opponent:
    """`name` is `random`, `rollout`, `rollout:SIMULATIONS`, what `checkpoint_at` takes, or a script."""
    if name == RANDOM:
        return RANDOM_PLAY
    if found := re.fullmatch(r"rollout(?::([0-9]{1,9}))?", name):
        if not spaces.is_game:
            raise InputError(
                f"The opponent '{name}' searches, which this environment does not allow. Use random."
            )
        if not 0 < (simulations := int(found[1] or _ROLLOUT_SIMULATIONS)) <= MAX_SIMULATIONS:
            raise InputError(f"The opponent '{name}' should have from 1 to {MAX_SIMULATIONS:,} simulations.")
        return simulations
    if not any(os.path.exists(os.path.expanduser(one)) for one in (name, name.rpartition(":")[0])):
        if (found := CODE_NAME.fullmatch(name)) and found[1] != "rollout":
            return find_script(name)
        raise InputError(
            f"The opponent is '{name}', but should be random, rollout, rollout:SIMULATIONS, a run's "
            "directory, RUN_DIR:CHECKPOINT, a checkpoint's file or a script as module:function."
        )
    other = checkpoint_at(name)
    if spaces.is_game:
        own, title = env.unwrapped.title, _title(other)
        if title != own:
            raise InputError(
                f"The opponent in {name} plays {title}, not {own}. Choose a run of the same game."
            )
    if not other.spaces.fit(describe_env(env, other.config.observation_keys)):
        raise InputError(
            f"The opponent in {name} plays {other.config.env}, which has {other.spaces}, and not {spaces}. "
            "Choose a run of the same game."
        )
    return other


def _title(checkpoint: Checkpoint) -> str:
    if not checkpoint.spaces.is_game:
        return checkpoint.config.env
    with closing(EnvSource.of(checkpoint.config).single()) as env:
        return str(env.unwrapped.title)


def simulations_of(side: Opponent) -> int:
    """How many its search makes for a move, unless it is told otherwise."""
    if isinstance(side, Checkpoint) and ALGORITHMS[side.config.algorithm].searches:
        return int(side.config.algorithm_settings.simulations)
    return side if isinstance(side, int) else 0


def players_for(
    side: Opponent,
    run: Checkpoint,
    env: Any,
    envs: int,
    rng: np.random.Generator,
    simulations: int | None = None,
    stochastic: bool = False,
) -> dict[str, Player]:
    """The player of each agent of `run`'s environment `env`, for up to `envs` games at once."""
    agents = run.spaces.agents or PLAYERS
    if simulations_of(side):
        game = require_bare_game(env)
        if isinstance(side, Checkpoint):
            search = trained_player(side, game, envs, simulations, stochastic, rng)
        else:
            search = rollout_player(game, envs, simulations_of(side), rng)
        return dict.fromkeys(agents, lambda turns: search([one.env.unwrapped for one in turns]).tolist())
    if isinstance(side, Checkpoint):
        return players_of(side, envs, stochastic, rng)
    if callable(side):
        return dict.fromkeys(agents, ScriptedPlayer(side, rng))
    players: dict[str, Player] = {}
    for policy in policy_specs(run.config, run.spaces):
        player = RandomPlayer(policy.spaces, policy.config.action_mask, rng)
        players |= dict.fromkeys(policy.spaces.agents or PLAYERS, player)
    return players
