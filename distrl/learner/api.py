"""Starts a learner, from Python or from a command, or tries a config without training."""

import functools
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any

from distrl.actor.multi_agent_rollout import open_rollout
from distrl.agent.resolution import Request
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.atomic import require_writable
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.core import heartbeat
from distrl.core.errors import InputError, RunError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.interrupts import StopRequest
from distrl.core.script_code import PickledCode, using
from distrl.datasets.recording import is_recording
from distrl.envs.script_envs import name_env, require_no_instance
from distrl.evaluation.environments import remember_env
from distrl.learner.demonstrations.reading import read_demonstrations
from distrl.learner.distributed.coordinator import (
    RankCoordinator,
    broadcast_start,
    connecting_ranks,
    require_same_experiment,
)
from distrl.learner.distributed.rank_info import SINGLE_RANK, RankInfo
from distrl.learner.episode_writer import recording_path
from distrl.learner.job import LearnerJob
from distrl.learner.lifecycle import Learner
from distrl.learner.live_run import LiveRun
from distrl.learner.outcome import ActorsLost, Interrupted, Run, is_finished, summarize
from distrl.learner.policies import PoliciesState, needs_policies_state
from distrl.learner.reporter import Callback, Display, open_exporter
from distrl.learner.resident import divides_among_ranks
from distrl.learner.resuming import ResumePoint, new_start, preview_start, resumed
from distrl.learner.server import answer_late_actors, linger_seconds, open_server
from distrl.learner.state import RunState, TrainState
from distrl.learner.steering import Orders
from distrl.ope.background import check_ope_dataset
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.notebook import LiveTable
from distrl.telemetry.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_DRY_RUN_ENVS = 2


def train(given: UserConfig, function: Callable[[dict[str, Any]], object] | None, started: float) -> Run:
    """Implements `distrl.train`. A signal or an error in the callback is raised once the run is saved."""
    callback = None if function is None else Callback(function)
    given, pickled_env = with_named_env(given)
    if _is_one_of_several():
        job = LearnerJob.pickled(given, pickled_env, started, is_followed=True)
        run, signal_number = LiveRun(job)._follow(callback), None
    else:
        table = LiveTable()
        try:
            with using(pickled_env):
                run, signal_number = train_until_stopped(
                    given, callback, started, display=lambda config, row: table.update(config.run_dir, row)
                )
        except BaseException as error:
            table.fail(error)
            raise
        table.finish(run.dir, run.summary)
    remember_env(run.dir, pickled_env)
    if signal_number:
        signal.raise_signal(signal_number)
    if callback and callback.error is not None:
        callback.error.add_note(f"The run is saved in {run.dir}.")
        raise callback.error
    return run


def _is_one_of_several() -> bool:
    """Whether the caller is a thread or a pool's worker, as a tuner's trial is. Its learner needs a process.

    Threads would share torch's generator, and in a forked worker torch's threads can hang for ever.
    """
    return threading.current_thread() is not threading.main_thread() or bool(multiprocessing.parent_process())


def start(given: UserConfig, started: float) -> LiveRun:
    """Implements `distrl.start`, whose child process calls `train_until_stopped`."""
    given, pickled_env = with_named_env(given)
    run = LiveRun(LearnerJob.pickled(given, pickled_env, started))
    remember_env(run.dir, pickled_env)
    return run


def train_until_stopped(
    given: UserConfig,
    callback: Callback | None,
    started: float,
    orders: Orders | None = None,
    display: Display | None = None,
) -> tuple[Run, int | None]:
    """Trains with local actors. Also returns the signal that has stopped the run, if one has."""
    try:
        run = run_learner(
            given, local_actors=True, started=started, display=display, callback=callback, orders=orders
        )
    except ActorsLost as lost:
        raise RunError(f"{lost} {lost.cause or ''}".rstrip()) from None
    except Interrupted as interrupted:
        return interrupted.run, interrupted.signal
    return run, None


def with_named_env(given: UserConfig) -> tuple[UserConfig, PickledCode | None]:
    """Replaces a callable `env` by its name. One that actors cannot import is also returned, pickled."""
    require_no_instance(env := given.keys.get("env"))
    if (named := name_env(env)) is None:
        return given, None
    name, arguments, pickled_env = named
    keys = given.keys | {"env": name}
    if arguments and isinstance(own := keys.get("env_args") or {}, dict):
        keys["env_args"] = arguments | own
    return replace(given, keys=keys), pickled_env


def run_learner(
    given: UserConfig,
    *,
    local_actors: bool,
    started: float,
    display: Display | None = None,
    rank_info: RankInfo = SINGLE_RANK,
    callback: Callback | None = None,
    directory: RunDirectory | None = None,
    orders: Orders | None = None,
) -> Run:
    """Trains a run, or resumes it. `started` is when the command began, on the monotonic clock."""
    request = Request(given, rank_info.size, rank_info.rank, rank_info.local_rank, local_actors)
    heartbeat.pause()  # starting takes as long as it takes
    with ExitStack() as resources:
        resources.callback(request.close)
        directory = directory or RunDirectory(request.run_dir)
        # While it waits for the others, a rank answers probes: it is healthy, and not ready.
        with closing(open_exporter(request.new_run, rank_info)) if rank_info.size > 1 else nullcontext():
            ranks = resources.enter_context(connecting_ranks(rank_info, request.new_run, local_actors))
            coordinator = RankCoordinator(rank_info, ranks, resources.enter_context(StopRequest()))
            require_same_experiment(ranks, given, request.spaces)
            start, demonstrations = ResumePoint(request.new_run, request.spaces, None), None
            if coordinator.is_first:
                start, demonstrations = _claim(request, directory, resources, local_actors)
            config, _, stored = start = broadcast_start(ranks, start)
            # All ranks or none, because their collectives would differ.
            is_resident = ranks.totals(request.is_resident) == [ranks.size]
        if not (is_resident and divides_among_ranks(config, request.spaces, ranks.size)):
            request.close()  # each actor builds its own simulator
        try:
            if stored and is_finished(config, stored.progress):
                return _already_finished(config, stored, directory, coordinator, local_actors, started)
            learner = Learner(
                start,
                directory,
                coordinator,
                resources,
                local_actors,
                callback,
                started,
                request.simulator,
                demonstrations,
            )
            del demonstrations  # the learner lets go of them once they are used
            return learner.run(request.code_digest, display, orders)
        except OSError as error:
            raise RunError(
                f"The run in {directory.path} cannot go on: {error}. Once that is put right, "
                f"{directory.resuming_command} resumes from the last checkpoint."
            ) from None


def _claim(
    request: Request, directory: RunDirectory, resources: ExitStack, local_actors: bool
) -> tuple[ResumePoint, Fragment | None]:
    """Locks the directory. Returns where the run in it resumes or starts, and the demonstrations it needs."""
    new = functools.cache(lambda: _with_demonstrations(new_start(request, local_actors)))
    if not os.path.exists(directory.path):
        new()  # so that a refusal leaves no directory behind
    resources.enter_context(directory.claimed())
    stored = directory.resume_point()
    return _with_demonstrations(resumed(request, stored)) if stored else new()


def _with_demonstrations(start: ResumePoint) -> tuple[ResumePoint, Fragment | None]:
    is_over = start.stored and is_finished(start.config, start.stored.progress)
    return start, None if is_over else read_demonstrations(start)


def _already_finished(
    config: Config,
    stored: Checkpoint,
    directory: RunDirectory,
    coordinator: RankCoordinator,
    local_actors: bool,
    started: float,
) -> Run:
    """Trains nothing, but still tells the actors that are waiting that the run is over."""
    progress = stored.progress
    summary = summarize("finished", progress, started, 0.0)
    if coordinator.is_first:
        limit = "steps" if progress.env_steps >= config.steps else "stop_return"
        log.info(
            "%s has reached its %s. To train on, raise that or choose another run_dir.", directory.path, limit
        )
        if directory.summary().get("status") != "finished":
            directory.end(summary)
        summary = directory.summary()
    if seconds := linger_seconds(config, local_actors):
        with (
            closing(open_server(config, stored.spaces, local_actors, coordinator.rank_info)) as server,
            closing(open_exporter(config, coordinator.rank_info)) as exporter,
        ):
            exporter.metric_values |= {
                name: getattr(progress, name) for name in ("env_steps", "updates", "episodes")
            }
            exporter.metric_values |= {"target_steps": config.steps, "run_finished": 1}
            exporter.is_ready = True
            answer_late_actors(server, seconds, coordinator.is_signalled)
    return Run(directory.path, summary)


def dry_run(given: UserConfig) -> tuple[Config, dict[str, AgentSpec]]:
    """Collects one fragment, writes nothing, and returns what `train` would use, with each trained policy."""
    with closing(Request(given)) as request:
        return _dry_run(request)


def _dry_run(request: Request) -> tuple[Config, dict[str, AgentSpec]]:
    (config, spaces, stored), demonstrations = _with_demonstrations(preview_start(request))
    recording = recording_path(config) if config.record else None
    if recording and os.path.isfile(recording) and recording.stat().st_size and not is_recording(recording):
        raise InputError(f"record is {recording}, which is not a recording. Choose another path.")
    try:
        RunDirectory(config.run_dir).require_writable()
        if recording:
            require_writable("record", recording)
    except InputError as error:  # the config may be meant for another machine
        log.warning("On this machine, %s", error)
    envs = config.envs_per_actor if request.simulator else min(config.envs_per_actor, _DRY_RUN_ENVS)
    small = config.model_copy(update={"envs_per_actor": envs})
    state: RunState
    if needs_policies_state(config):
        members = (state := PoliciesState(config, spaces, Hardware("cpu", "eager"), stored)).members
    else:
        members = {"": (state := TrainState(config, request.spaces, Hardware("cpu", "eager"), None))}
    with closing(state), closing(open_rollout(small, request.spaces, 0, Stopwatch(*ACTOR_PHASES))) as rollout:
        check_ope_dataset(state.policy_snapshot())
        if demonstrations:
            members[""].adopt_demonstrations(demonstrations)
        rollout.load(state.parameters)
        fragment = rollout.collect()
        for name, member in members.items():
            member.parts.connectors.learn(fragment.policies.get(name, fragment))
            member.parts.connectors.rewards(fragment.policies.get(name, fragment))
    return config, {name: member.parts for name, member in members.items()}
