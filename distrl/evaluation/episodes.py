"""A policy's return over whole episodes."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from distrl.agent.policy import Policy
from distrl.agent.search.players import find_opponent, open_game
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.core import heartbeat
from distrl.core.consent import give_consent
from distrl.core.errors import DistrlError, InputError, RunError, blame_environment
from distrl.core.jit import require_numba
from distrl.core.spaces import Spaces
from distrl.core.trust import UntrustedCode
from distrl.envs.agents import AgentGroup
from distrl.envs.draws import draws_undone, seeded
from distrl.envs.masks import find_mask
from distrl.envs.recipe import MAIN, PickledEnv, using
from distrl.envs.results import StepError, checked_start, transposed_steps
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env
from distrl.evaluation.camera import Camera, NoPicture, drawing, filming
from distrl.evaluation.match import Match, play_match
from distrl.evaluation.recording_policy import RecordingPolicy
from distrl.evaluation.side_by_side import for_copies, play_side_by_side
from distrl.evaluation.video import require_video_path
from distrl.transport.messages import EvalRequest, EvalResult

DEFAULT_MAX_STEPS = 10_000  # for an environment that declares no time limit
_LIMIT_IN_MEAN_LENGTHS = 4
_MOST_TRIAL_STEPS = 100_000
_MOST_COPIES = 16


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std_return: float
    episodes: int
    mean_length: float
    capped_episodes: int  # cut off at `max_steps` by us, not ended by the environment
    max_steps: int
    is_cut: bool  # at a length that neither the user nor the environment chose, so the returns are not whole
    match: Match | None = None


@contextmanager
def on_environment(checkpoint: Checkpoint, env: str | None) -> Iterator[Checkpoint]:
    """With `env` in place of its own. A script's is replaced also for an opponent from the same script."""
    config = checkpoint.config
    give_consent(env)
    try:
        EnvSource(env or config.env, config.env_args)  # refuses a wrong name before it stands for anything
    except UntrustedCode as error:
        raise InputError(f"{checkpoint.path}: {error}") from None
    if env is None:
        yield checkpoint
        return
    stand_in = PickledEnv(config.env, lambda **arguments: EnvSource(env, arguments).single())
    with using(stand_in if config.env.startswith(MAIN) else None):
        yield replace(checkpoint, config=config.model_copy(update={"env": env}))


def evaluate_game(
    checkpoint: Checkpoint, opponent: str, games: int, seed: int, max_steps: int | None = None, **options: Any
) -> Evaluation:
    """A return is the policy's outcome, from -1 to 1. `options` are those of `play_match`."""
    with seeded(seed):
        limit, against = max_steps or DEFAULT_MAX_STEPS, find_opponent(opponent, open_game(checkpoint))
        match = play_match(checkpoint, against, games, seed, max_moves=limit, **options)
    mean, std, length = float(match.outcomes.mean()), float(match.outcomes.std()), float(match.lengths.mean())
    return Evaluation(
        mean, std, games, length, match.capped, limit, bool(match.capped and not max_steps), match
    )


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
    copies: int = 1,
) -> Evaluation:
    """Episode i is reset with `seed + i`. A policy that can search does so, unless `simulations` is 0.

    Several `copies` of the environment are for one agent that neither searches, records nor films.
    """
    config, can_search = checkpoint.config, ALGORITHMS[checkpoint.config.algorithm].searches
    if simulations and not can_search:
        raise InputError(f"A policy trained with {config.algorithm} cannot search. Leave out --simulations.")
    if searches := can_search and simulations != 0:
        require_numba()
    if video:
        require_video_path(video)
    policy_seed = int(np.random.default_rng(seed).integers(2**63))
    recording = RecordingPolicy(checkpoint, stochastic, policy_seed, record, searches) if record else None
    acting = for_copies(checkpoint, copies) if copies > 1 else checkpoint
    policy = recording or Policy(acting, stochastic, policy_seed, env_may_differ=False)
    with (
        blame_environment(config.env),
        closing(policy),
        seeded(seed),
        closing(_open(config, draws=video is not None)) as env,
        filming(env, config.env, video) if video else nullcontext() as camera,
        ExitStack() as others,
    ):
        if not checkpoint.spaces.fit(spaces := describe_env(env)):
            raise InputError(
                f"The spaces of '{config.env}' have changed since training: it had {checkpoint.spaces}, now "
                f"{spaces}. Evaluate on the version that the policy was trained on."
            )
        chosen = max_steps or _time_limit(env)
        limit = chosen or default_max_steps or step_limit(checkpoint.progress.mean_episode_length)
        envs = [env, *(others.enter_context(closing(_open(config, False))) for _ in range(copies - 1))]
        asks_for_masks = config.action_mask == "method"

        def play(player: Policy, *episode: Any) -> tuple[float, int, bool]:
            if spaces.agents:
                return _play_together(env, player, *episode)
            act = partial(_act, player, asks_for_masks=asks_for_masks)
            return _play(
                partial(player.search, simulations=simulations) if searches else act, env, player, *episode
            )

        played = []
        try:
            if not (chosen or default_max_steps or checkpoint.progress.mean_episode_length):
                # Nothing tells how long an episode is, so one gets the steps of several to show it.
                with closing(Policy(checkpoint, stochastic, policy_seed, env_may_differ=False)) as trial:
                    steps = min(episodes * limit, _MOST_TRIAL_STEPS)
                    _, length, is_endless = play(trial, seed, steps, None, None)
                limit = step_limit(None if is_endless else length)
            for episode_seed in range(seed, seed + episodes, copies):
                if copies > 1:
                    seeds = range(episode_seed, seed + episodes)[:copies]
                    played += play_side_by_side(envs, policy, seeds, limit, asks_for_masks)
                else:
                    played.append(play(policy, episode_seed, limit, recording, camera))
                if recording:
                    recording.save(episode_seed)
        except NoPicture:
            raise
        except InputError as error:
            raise RunError(f"The environment '{config.env}' failed. {error}") from None
    returns, lengths, capped = np.array(played).T
    mean, std = float(returns.mean()), float(returns.std())
    is_cut = bool(capped.any() and not chosen)
    return Evaluation(mean, std, episodes, float(lengths.mean()), int(capped.sum()), limit, is_cut)


def step_limit(mean_length: float | None, least: int = DEFAULT_MAX_STEPS) -> int:
    """For an environment that declares none. Episodes that end by themselves in training are not cut."""
    return max(least, math.ceil(_LIMIT_IN_MEAN_LENGTHS * (mean_length or 0)))


def evaluate_in_training(config: Config, spaces: Spaces, request: EvalRequest) -> EvalResult:
    """As `distrl eval` would. Training's draws go on undisturbed."""
    parameters, seed, episodes, max_steps = request
    checkpoint = Checkpoint(config, spaces, Progress(), parameters.weights.named(), parameters.statistics, {})
    if spaces.is_game:
        played = evaluate_game(checkpoint, config.eval_opponent or "random", episodes, seed)
    else:
        # Only an environment with a vector form is known to allow many copies.
        has_copies = config.vectorize and not spaces.agents
        copies = min(episodes, config.envs_per_actor, _MOST_COPIES) if has_copies else 1
        try:
            played = evaluate(checkpoint, episodes, seed, False, None, max_steps, copies=copies)
        except DistrlError as error:
            raise RunError(
                "The evaluation failed. It opens one more copy of the environment; if there cannot be one, "
                f"set eval_every=null and stop_return=null. {error}"
            ) from None
    cut_at = played.max_steps if played.is_cut else 0
    tally = played.match.tally() if played.match else None
    return EvalResult(episodes, played.mean_return, played.std_return, cut_at, tally)


def _open(config: Config, draws: bool) -> Any:
    source = EnvSource(config.env, config.env_args)
    with draws_undone():  # it tries a copy
        make = drawing(source) if draws else source.single
    return make()


def _time_limit(env: Any) -> int | None:
    """Only a registered environment has a `spec`."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    if isinstance(env, gym.wrappers.TimeLimit):
        return env._max_episode_steps
    return getattr(getattr(env, "spec", None), "max_episode_steps", None)


def _act(policy: Policy, env: Any, observation: Any, info: Any, reward: float, asks_for_masks: bool) -> Any:
    mask = find_mask("method", env, None, None) if asks_for_masks else None
    return policy.act(observation, info, reward=reward, action_mask=mask)


def _play(
    act: Callable[..., Any],
    env: Any,
    policy: Policy,
    seed: int,
    max_steps: int,
    recording: RecordingPolicy | None,
    camera: Camera | None,
) -> tuple[float, int, bool]:
    """The episode's return and length, and whether it was capped."""
    observation, info = checked_start(env.reset(seed=seed))
    policy.reset()
    if camera:
        camera.shoot()
    total = reward = 0.0
    for length in range(1, max_steps + 1):
        heartbeat.beat()
        result = env.step(act(env, observation, info or {}, reward=reward))
        (observation,), (reward,), terminated, truncated, (info,) = transposed_steps([result])
        total = _finite(total + reward)
        if camera:
            camera.shoot()
        if recording:
            recording.note_steps([result], length == max_steps)
        if terminated or truncated:
            return total, length, False
    return total, max_steps, True


def _play_together(
    env: Any,
    policy: Policy,
    seed: int,
    max_steps: int,
    recording: RecordingPolicy | None,
    camera: Camera | None,
) -> tuple[float, int, bool]:
    """The return is the mean over the agents' lives, as in training."""
    party = AgentGroup(env)
    party.reset(seed)
    policy.reset()
    if camera:
        camera.shoot()
    total, lives, length = 0.0, 0, 0
    rewards: dict[Any, float] = {}  # of the agents whose lives go on
    while party.observations and length < max_steps:
        heartbeat.beat()
        lives += len(party.observations.keys() - rewards.keys())
        steps = party.step(policy.act(party.observations, party.infos, reward=rewards))
        _, paid, terminated, truncated, _ = transposed_steps(list(steps.values()))
        total, length, rewards = _finite(total + paid.sum()), length + 1, {}
        if camera:
            camera.shoot()
        if recording:
            recording.note_steps(list(steps.values()), length == max_steps)
        for agent, reward, has_ended in zip(steps, paid, terminated | truncated, strict=True):
            if has_ended:
                policy.reset(agent)
            else:
                rewards[agent] = reward
    return total / lives, length, bool(party.observations)


def _finite(total: float) -> float:
    if not math.isfinite(total):
        raise StepError("a reward is NaN or infinite")
    return float(total)
