"""A learner's way to its run: the other ranks, the directory, and the point to start from."""

import functools
import logging
import os
from contextlib import ExitStack, closing, nullcontext

from distrl.agent.data_digest import DataFiles
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.core import heartbeat
from distrl.core.errors import RunError
from distrl.core.signals import StopRequest
from distrl.learner.callback import Callback
from distrl.learner.distributed.broadcast import brief, require_same_experiment
from distrl.learner.distributed.coordinator import RankCoordinator, joining
from distrl.learner.distributed.rank_info import ONLY, RankInfo
from distrl.learner.lifecycle import Learner
from distrl.learner.listening import linger_seconds, open_server, turn_away
from distrl.learner.loop import is_finished
from distrl.learner.outcome import Run, summarize
from distrl.learner.reporter import Display, open_exporter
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
    """`started` is when the command began, on the monotonic clock. A `callback` is for a single learner."""
    request = Request(given, place.size)
    directory = directory or RunDirectory(request.run_dir)
    heartbeat.rest()  # starting takes as long as it takes
    with ExitStack() as resources:
        # While it waits for the others, a rank answers probes: it is healthy, and not ready.
        with closing(open_exporter(request.new_run, place)) if place.size > 1 else nullcontext():
            ranks = resources.enter_context(joining(place, request.new_run, local_actors))
            coordinator = RankCoordinator(place, ranks, resources.enter_context(StopRequest()))
            require_same_experiment(ranks, given, request.spaces)
            origin = ResumePoint(request.new_run, request.spaces, None)
            if coordinator.is_first:
                origin = _claim(request, directory, resources, local_actors)
            config, spaces, stored = brief(ranks, *origin)
        try:
            if stored and is_finished(config, stored.progress):
                return _already_finished(config, stored, directory, coordinator, local_actors, started)
            # Before any actor starts, since its environment may write to a file.
            data = DataFiles(config, started, stored.progress.data_digests if stored else None)
            learner = Learner(config, spaces, directory, coordinator, resources, local_actors, callback, data)
            return learner.run(stored, request.code_digest, started, display)
        except OSError as error:
            raise RunError(
                f"The run in {directory.path} cannot go on: {error}. Once that is put right, "
                f"{directory.resuming_command} resumes from the last checkpoint."
            ) from None


def _claim(
    request: Request, directory: RunDirectory, resources: ExitStack, local_actors: bool
) -> ResumePoint:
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
    progress = stored.progress
    summary = summarize("finished", progress, started, None)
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
            closing(open_server(config, stored.spaces, local_actors, coordinator.place)) as server,
            closing(open_exporter(config, coordinator.place)) as exporter,
        ):
            exporter.figures |= {
                name: getattr(progress, name) for name in ("env_steps", "updates", "episodes")
            }
            exporter.figures |= {"target_steps": config.steps, "run_finished": 1}
            exporter.is_ready = True
            turn_away(server, seconds, coordinator.is_signalled)
    return Run(directory.path, summary)
