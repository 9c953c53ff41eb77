"""Checks what a user asks of `distrl eval` or `distrl.evaluate`, and runs that evaluation."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distrl.agent.search.policy import require_simulations
from distrl.checkpoint.file import Checkpoint
from distrl.config.policies import assigned_agents
from distrl.core.consent import give_consent
from distrl.core.errors import InputError
from distrl.evaluation.environments import given_environment, is_instance
from distrl.evaluation.episodes import evaluate, evaluate_game, plays_matches
from distrl.evaluation.result import Evaluation

log = logging.getLogger(__name__)

_LIMITS = {
    "episodes": (1, 1_000_000),
    "seed": (0, 2**32 - 1),
    "workers": (0, 256),
    "num_envs": (1, 1_000_000),
    "max_steps": (1, 2**62),
    "opening": (0, 1_000_000),
}
_OPTIONAL = ("num_envs", "max_steps", "opening")
_NOT_IN_MATCHES = {
    "record": "where a policy's value depends on its opponent, so `distrl ope` could not use a recording. "
    "Leave out --record.",
    "video": "whose matches are not filmed. Leave out --video; `distrl play` shows the board.",
    "workers": "whose matches are played together in one process. Leave out --workers.",
    "num_envs": "whose matches are played together in one process. Leave out --num-envs.",
}


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The arguments of `distrl.evaluate` as the user gave them."""

    env: Any
    env_args: Any
    wrappers: Any
    episodes: int
    seed: int
    stochastic: bool
    max_steps: int | None
    workers: int
    num_envs: int | None
    simulations: int | None
    opponent: str | os.PathLike[str] | Callable[..., Any] | None
    opening: int | None
    record: str | os.PathLike[str] | None
    video: str | os.PathLike[str] | None


def run_evaluation(checkpoint: Checkpoint, options: EvalOptions) -> tuple[Evaluation, Checkpoint]:
    """Also returns the checkpoint, with the config of the environment that was played."""
    numbers: dict[str, Any] = {name: _whole_number(name, getattr(options, name)) for name in _LIMITS}
    options = replace(options, **numbers)
    if options.simulations is not None:
        require_simulations(options.simulations)
    if checkpoint.policy_name:
        raise InputError(
            f"'{checkpoint.policy_name}' acts for only some of the agents. Evaluate its whole run."
        )
    given = options.env, options.env_args, options.wrappers
    with given_environment(checkpoint, *given, pickles=bool(options.workers or options.record)) as placed:
        result = (_play_games if _is_match(placed, options) else _play_episodes)(placed, options)
    result = result.by_policy(assigned_agents(placed.config.policies, placed.spaces.agents))
    if result.capped_episodes and (result.match or not result.is_cut):
        log.warning(
            "%d of %d episodes had not ended and were capped at %d steps. --max-steps changes the cap.",
            *(result.capped_episodes, result.episodes, result.max_steps),
        )
    return result, placed


def opponent_of(checkpoint: Checkpoint, options: EvalOptions) -> str | Callable[..., Any]:
    opponent = options.opponent or checkpoint.config.eval_opponent or "random"
    return opponent if callable(opponent) else os.fspath(opponent)


def _is_match(checkpoint: Checkpoint, options: EvalOptions) -> bool:
    """For what only episodes have, such as a video, a run plays itself unless an opponent is named."""
    config, spaces = checkpoint.config, checkpoint.spaces
    if options.opponent is not None or options.opening is not None:
        return spaces.has_several_players
    needs_episodes = any(getattr(options, name) for name in _NOT_IN_MATCHES) or is_instance(options.env)
    return plays_matches(config, spaces) and (spaces.is_game or not needs_episodes)


def _play_episodes(checkpoint: Checkpoint, options: EvalOptions) -> Evaluation:
    if options.opponent is not None or options.opening is not None:
        name = checkpoint.config.env
        raise InputError(
            f"'{name}' is not a game of two players or more. Leave out --opponent and --opening."
        )
    record, video = (
        Path(os.path.expanduser(one)) if one else None for one in (options.record, options.video)
    )
    if record and len(checkpoint.config.policies) > 1:
        raise InputError(
            "A recording has the episodes of one policy, and the run has several. Leave out --record."
        )
    if options.workers and (record or video):
        raise InputError("A recording or a video is written by one process. Leave out --workers.")
    if video and is_instance(options.env) and getattr(options.env, "render_mode", None) != "rgb_array":
        raise InputError("For a video, make the environment with render_mode='rgb_array', or pass its id.")
    result = evaluate(
        *(checkpoint, options.episodes, options.seed, options.stochastic, options.max_steps),
        simulations=options.simulations,
        record=record,
        video=video,
        copies=None,
        max_copies=options.num_envs,
        workers=options.workers,
        has_one_env=is_instance(options.env),
    )
    if video:
        log.info("The video is in %s.", video)
    return result


def _play_games(checkpoint: Checkpoint, options: EvalOptions) -> Evaluation:
    for name, reason in _NOT_IN_MATCHES.items():
        if getattr(options, name):
            raise InputError(f"'{checkpoint.config.env}' is a game, {reason}")
    if is_instance(options.env):
        raise InputError("A match needs many boards. Pass the game's class, or a function that makes one.")
    own = {"simulations": options.simulations, "stochastic": options.stochastic, "opening": options.opening}
    give_consent(options.opponent)
    opponent = opponent_of(checkpoint, options)
    return evaluate_game(checkpoint, opponent, options.episodes, options.seed, options.max_steps, **own)


def _whole_number(name: str, value: Any) -> int | None:
    if value is None and name in _OPTIONAL:
        return None
    low, high = _LIMITS[name]
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value == int(value)):
        raise InputError(f"{name} is {value!r:.80}, but should be a whole number from {low} to {high:,}.")
    return int(value)
