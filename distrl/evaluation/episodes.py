"""Evaluates a checkpoint's policy over whole episodes or games, for `distrl eval` and during training."""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distrl.agent.opponents import Opponent
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.policies import trained_agents
from distrl.config.schema import Config
from distrl.core.errors import DistrlError, InputError, RunError, blame_environment
from distrl.core.imports import require_numba
from distrl.core.signatures import named_parameters
from distrl.core.spaces import Spaces
from distrl.envs.batched import BatchedSimulator
from distrl.envs.inspection import time_limit
from distrl.envs.opening import open_simulator
from distrl.envs.seeding import generators_restored, seeded
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env, describe_vector
from distrl.evaluation.batch_runner import BatchRunner
from distrl.evaluation.evaluated_policy import MAX_COPIES, can_batch, evaluated_policy, is_small
from distrl.evaluation.match import play_match
from distrl.evaluation.recording_policy import RecordingPolicy
from distrl.evaluation.result import Evaluation, PlayedEpisode
from distrl.evaluation.runner import EpisodeRunner
from distrl.evaluation.video import (
    RenderError,
    filming,
    rendering_factory,
    require_video_path,
    with_rendering,
)
from distrl.evaluation.workers import play_in_workers
from distrl.transport.messages import EvalRequest, EvalResult

DEFAULT_MAX_STEPS = 10_000  # for an environment that declares no time limit
_LIMIT_IN_MEAN_LENGTHS = 4
_MAX_TRIAL_STEPS = 100_000


def plays_matches(config: Config, spaces: Spaces) -> bool:
    """Whether a run is evaluated against an opponent, unless the user says otherwise."""
    return bool(config.eval_opponent) or (spaces.is_game and len(config.policies) < 2)


def evaluate_game(
    checkpoint: Checkpoint,
    opponent: Opponent | str,
    games: int,
    seed: int,
    max_steps: int | None = None,
    **options: Any,
) -> Evaluation:
    """A return is that of the policy's side. `options` are those of `play_match`."""
    limit = max_steps or DEFAULT_MAX_STEPS
    with seeded(seed):
        match = play_match(checkpoint, opponent, games, seed, max_moves=limit, **options)
    return Evaluation.of_match(match, limit, bool(max_steps))


def evaluate(
    checkpoint: Checkpoint,
    episodes: int,
    seed: int,
    stochastic: bool,
    max_steps: int | None,
    default_max_steps: int | None = None,
    simulations: int | None = None,
    record: Path | None = None,
    video: Path | None = None,
    copies: int | None = 1,
    max_copies: int | None = None,
    workers: int = 0,
    has_one_env: bool = False,
) -> Evaluation:
    """Episode i is reset with `seed + i`. A policy that can search does so, unless `simulations` is 0.

    `default_max_steps` caps episodes if neither `max_steps` nor the environment does. Each process plays up
    to `copies` episodes at once, if the policy `can_batch`. With None it plays as many as leave the results
    as they are, up to the user's `max_copies`. With `has_one_env` the config names one instance.

    A batched simulator plays the first episode of each of its environments, in as many rounds as it takes.
    """
    config, can_search = checkpoint.config, ALGORITHMS[checkpoint.config.algorithm].searches
    if simulations and not can_search:
        raise InputError(f"A policy trained with {config.algorithm} cannot search. Leave out --simulations.")
    if can_search and simulations != 0:
        require_numba()
    if video:
        require_video_path(video)
    policy_seed = int(np.random.default_rng(seed).integers(2**63))
    source, seeds = EnvSource.of(config), range(seed, seed + episodes)
    mean_length = checkpoint.progress.mean_episode_length
    with ExitStack() as resources:
        resources.enter_context(seeded(seed))
        count = min(episodes, max_copies or config.envs_per_actor)
        if simulator := resources.enter_context(_borrowed_simulator(checkpoint, source, count, video)):
            if workers:
                raise InputError(f"env '{config.env}' is a batched simulator. Leave out --workers.")
            chosen_limit = max_steps or simulator.time_limit
            limit = chosen_limit or default_max_steps or step_limit(mean_length)
            with (
                blame_environment(config.env),
                filming(simulator, config.env, video) if video else nullcontext() as camera,
                closing(BatchRunner(checkpoint, simulator, stochastic, policy_seed, record, camera)) as batch,
            ):
                return Evaluation.of(batch.play(seeds, limit), limit, bool(chosen_limit))
        checks_seeding = copies is None and max_copies is None
        if record or video or has_one_env or not can_batch(checkpoint, stochastic):
            copies = 1
        copies = min(copies or _usual_copies(checkpoint, source, max_copies), MAX_COPIES)
        options = _RunnerOptions(stochastic, policy_seed, simulations, record, video, has_one_env)
        with _open_runner(checkpoint, source, options) as runner:
            if checks_seeding and getattr(runner.envs[0], "render_mode", None):
                copies = 1  # or they would share a window, or overwrite each other's videos
            chosen_limit = max_steps or time_limit(runner.envs[0])
            limit = chosen_limit or default_max_steps or step_limit(mean_length)
            if not (chosen_limit or default_max_steps or mean_length):
                # Nothing tells how long an episode is, so a trial with the steps of all of them finds out.
                with closing(evaluated_policy(checkpoint, stochastic, policy_seed, has_one_env)) as fresh:
                    trial_runner = replace(runner, policy=fresh, camera=None)
                    (trial,) = trial_runner.play(seeds[:1], min(episodes * limit, _MAX_TRIAL_STEPS))
                limit = step_limit(None if trial.is_capped else trial.length)
            if not workers:
                return Evaluation.of(
                    runner.play(seeds, limit, copies, checks_seeding), limit, bool(chosen_limit)
                )
    play = functools.partial(_play_share, options, limit, copies, checks_seeding)
    return Evaluation.of(play_in_workers(play, checkpoint, seeds, workers), limit, bool(chosen_limit))


class _RunnerOptions(NamedTuple):
    stochastic: bool
    policy_seed: int
    simulations: int | None
    record: Path | None
    video: Path | None
    has_one_env: bool


@contextmanager
def _open_runner(
    checkpoint: Checkpoint, source: EnvSource, options: _RunnerOptions
) -> Iterator[EpisodeRunner]:
    config, (stochastic, seed, simulations, record, video, has_one_env) = checkpoint.config, options
    searches = ALGORITHMS[config.algorithm].searches and simulations != 0
    with ExitStack() as resources:
        with generators_restored():  # these numbers are the environment's
            recording = record and RecordingPolicy(checkpoint, stochastic, seed, record, searches)
            policy = recording or evaluated_policy(checkpoint, stochastic, seed, has_one_env)
        resources.enter_context(blame_environment(config.env))
        resources.enter_context(closing(policy))
        env = resources.enter_context(closing(_open(source, renders=bool(video) and not has_one_env)))
        camera = resources.enter_context(filming(env, config.env, video)) if video else None
        _require_trained_spaces(checkpoint, describe_env(env, config.observation_keys))

        def open_copy() -> Any:
            return resources.enter_context(closing(source.single()))

        has_mask_method = config.action_mask == "method"
        try:
            yield EpisodeRunner(
                [env],
                open_copy,
                policy,
                trained_agents(config, checkpoint.spaces),
                has_mask_method,
                searches,
                simulations,
                camera,
            )
        except RenderError:
            raise
        except InputError as error:
            raise RunError(f"The environment '{config.env}' failed. {error}") from None


def _play_share(
    options: _RunnerOptions,
    limit: int,
    copies: int,
    checks_seeding: bool,
    checkpoint: Checkpoint,
    seeds: range,
) -> list[PlayedEpisode]:
    """What a worker does."""
    with seeded(seeds.start), _open_runner(checkpoint, EnvSource.of(checkpoint.config), options) as runner:
        return runner.play(seeds, limit, copies, checks_seeding)


def _usual_copies(checkpoint: Checkpoint, source: EnvSource, most: int | None) -> int:
    """By default as many as one process had in training. Copies that take an `env_index` would share it."""
    config, creator = checkpoint.config, source.receiver()
    if not is_small(checkpoint) or (creator and "env_index" in named_parameters(creator)):
        return 1
    return most or max(config.envs_per_actor // (config.env_workers or 1), 1)


@contextmanager
def _borrowed_simulator(
    checkpoint: Checkpoint, source: EnvSource, count: int, video: Path | None
) -> Iterator[BatchedSimulator | None]:
    """Yields None for single environments. The instance that is being trained on is taken if it is here."""
    config = checkpoint.config
    if not config.vectorize or source.has_vector_form or checkpoint.spaces.agents:
        yield None
        return
    source = with_rendering(source) if video else source
    searches = ALGORITHMS[config.algorithm].searches
    with open_simulator(source, count, config.device, any_size=True, needs_single=searches) as simulator:
        if simulator:
            found = describe_vector(simulator, config.observation_keys)
            _require_trained_spaces(checkpoint, found)
            if searches:
                raise InputError(f"env '{config.env}' is a batched simulator, which a search cannot use.")
            simulator.evaluations += 1
        elif video:
            source.close_spare()  # a video opens its own, and there may be room for only one
        yield simulator


def _require_trained_spaces(checkpoint: Checkpoint, found: Spaces) -> None:
    if not checkpoint.spaces.fit(found):
        raise InputError(
            f"The spaces of '{checkpoint.config.env}' have changed since training: it had "
            f"{checkpoint.spaces}, now {found}. Evaluate on the version that the policy was trained on."
        )


def step_limit(mean_length: float | None, least: int = DEFAULT_MAX_STEPS) -> int:
    """The cap for an environment with no time limit: well above the episodes' length in training."""
    return max(least, math.ceil(_LIMIT_IN_MEAN_LENGTHS * (mean_length or 0)))


def evaluate_in_training(config: Config, spaces: Spaces, request: EvalRequest) -> EvalResult:
    """Evaluates as `distrl eval` would, without disturbing training's random numbers."""
    parameters, seed, episodes, max_steps = request
    checkpoint = Checkpoint(config, spaces, Progress(), parameters.weights.named(), parameters.statistics, {})
    if plays_matches(config, spaces):
        played = evaluate_game(checkpoint, config.eval_opponent or "random", episodes, seed)
    else:
        # Only an environment with a vector form is known to allow many copies.
        has_copies = config.vectorize and not spaces.agents
        copies = min(episodes, config.envs_per_actor) if has_copies else 1
        try:
            played = evaluate(checkpoint, episodes, seed, False, None, max_steps, copies=copies)
        except DistrlError as error:
            raise RunError(
                "The evaluation failed. It opens one more copy of the environment, or resets a batched "
                f"simulator; if that cannot be, set eval_every=null and stop_return=null. {error}"
            ) from None
    cut_at = played.max_steps if played.is_cut else 0
    tally = played.match.tally() if played.match else None
    return EvalResult(episodes, played.mean_return, played.std_return, cut_at, tally, played.success_rate)


def _open(source: EnvSource, renders: bool) -> Any:
    with generators_restored():  # the factory opens an environment to look at it
        make = rendering_factory(source) if renders else source.single
    return make()
