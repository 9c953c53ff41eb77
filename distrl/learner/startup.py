"""Starts a learner: joins the other ranks, locks the run's directory, and finds where to begin."""

import functools
import logging
import os
from contextlib import ExitStack, closing, nullcontext

from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.core import heartbeat
from distrl.core.errors import RunError
from distrl.core.signals import StopRequest
from distrl.learner.distributed.coordinator import (
    RankCoordinator,
    broadcast_start,
    connecting_ranks,
    require_same_experiment,
)
from distrl.learner.distributed.rank_info import ONLY, RankInfo
from distrl.learner.lifecycle import Learner
from distrl.learner.listening import answer_late_actors, linger_seconds, open_server
from distrl.learner.outcome import Run, is_finished, summarize
from distrl.learner.reporter import Callback, Display, open_exporter
from distrl.learner.resuming import ResumePoint, fresh, resumed

log = logging.getLogger(__name__)


def run_learner(
    given: UserConfig,
    *,
    local_actors: bool,
    started: float,
    display: Display | None = None,
    place: RankInfo = ONLY,
    callback: Callback | None = None,
    directory: RunDirectory | None = None,
) -> Run:
    """Trains a run, or resumes it. `started` is when the command began, on the monotonic clock."""
    request = Request(given, place.size)
    directory = directory or RunDirectory(request.run_dir)
    heartbeat.rest()  # starting takes as long as it takes
    with ExitStack() as resources:
        # While it waits for the others, a rank answers probes: it is healthy, and not ready.
        with closing(open_exporter(request.new_run, place)) if place.size > 1 else nullcontext():
            ranks = resources.enter_context(connecting_ranks(place, request.new_run, local_actors))
            coordinator = RankCoordinator(place, ranks, resources.enter_context(StopRequest()))
            require_same_experiment(ranks, given, request.spaces)
            start = ResumePoint(request.new_run, request.spaces, None)
            if coordinator.is_first:
                start = _claim(request, directory, resources, local_actors)
            config, _, stored = start = broadcast_start(ranks, start)
        try:
            if stored and is_finished(config, stored.progress):
                return _already_finished(config, stored, directory, coordinator, local_actors, started)
            learner = Learner(start, directory, coordinator, resources, local_actors, callback, started)
            return learner.run(request.code_digest, display)
        except OSError as error:
            raise RunError(
                f"The run in {directory.path} cannot go on: {error}. Once that is put right, "
                f"{directory.resuming_command} resumes from the last checkpoint."
            ) from None


def _claim(
    request: Request, directory: RunDirectory, resources: ExitStack, local_actors: bool
) -> ResumePoint:
    """Locks the directory, and returns where the run in it resumes or starts."""
    new = functools.cache(lambda: fresh(request, local_actors))
    if not os.path.exists(directory.path):
        new()  # so that a refusal leaves no directory behind
    resources.enter_context(directory.claimed())
    stored = directory.resume_point()
    return resumed(request, stored) if stored else new()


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
            exporter.figures |= {
                name: getattr(progress, name) for name in ("env_steps", "updates", "episodes")
            }
            exporter.figures |= {"target_steps": config.steps, "run_finished": 1}
            exporter.is_ready = True
            answer_late_actors(server, seconds, coordinator.is_signalled)
    return Run(directory.path, summary)
