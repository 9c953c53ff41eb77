"""One start of a learner on a run: takes what it needs, learns, and leaves everything in order."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from distrl.algorithms import ALGORITHMS
from distrl.core import pulse
from distrl.core.errors import RunError
from distrl.core.interfaces import Hardware
from distrl.core.spaces import Spaces
from distrl.runtime.config.resolution import Request
from distrl.runtime.config.schema import Config
from distrl.runtime.config.sources import Given
from distrl.runtime.door import linger_seconds, listen_address, open_hub, turn_away
from distrl.runtime.fleet import Fleet
from distrl.runtime.hardware import taking_hardware
from distrl.runtime.judging.appraiser import Appraiser, require_judgeable
from distrl.runtime.judging.archivist import Archivist
from distrl.runtime.launcher import GRACE_SECONDS, ActorOptions, Launcher, describe_exit
from distrl.runtime.learner import is_finished, learn
from distrl.runtime.model import Diverged, Model
from distrl.runtime.progress import Progress
from distrl.runtime.reporter import Display, Reporter
from distrl.runtime.signals import StopRequest
from distrl.runtime.storage.checkpoint import Checkpoint
from distrl.runtime.storage.directory import RunDirectory
from distrl.runtime.storage.saver import Saver
from distrl.telemetry.catalog import LEARNER_METRICS, Figures, declared
from distrl.telemetry.prometheus import Exporter
from distrl.transport.keys import ActorKeys

log = logging.getLogger(__name__)

_EVALUATED = ("eval_return", "eval_score")


@dataclass(frozen=True)
class Run:
    """A run's directory, and the contents of its summary.json."""

    dir: Path
    summary: dict[str, Any]


class Interrupted(Exception):
    """A signal stopped the run, which is saved."""

    def __init__(self, signal: int, run: Run) -> None:
        self.signal = signal
        self.run = run


class ActorsLost(RunError):
    """Too few local actors are left. `cause` is the first error that one reported, already logged."""

    def __init__(self, message: str, cause: str | None) -> None:
        super().__init__(message)
        self.cause = cause


def run_learner(given: Given, *, local_actors: bool, started: float, display: Display | None = None) -> Run:
    """`started` is when the command began, on the monotonic clock."""
    request = Request(given)
    directory = RunDirectory(request.run_dir)
    pulse.rest()  # starting takes as long as it takes
    with StopRequest() as stop, directory.claimed(), ExitStack() as resources:
        stored = directory.resume_point()
        config = request.resumed(stored.config, stored.spaces) if stored else request.new_run
        spaces = stored.spaces if stored else request.spaces
        try:
            if stored and is_finished(config, stored.progress):
                return _already_finished(config, stored, stop, local_actors, started)
            return _Start(config, spaces, directory, stop, resources, local_actors).run(
                stored, started, display
            )
        except OSError as error:
            raise RunError(
                f"The run in {directory.path} cannot go on: {error}. Once that is put right, the same "
                "command resumes from the last checkpoint."
            ) from None


def _already_finished(
    config: Config, stored: Checkpoint, stop: StopRequest, local_actors: bool, started: float
) -> Run:
    directory, progress = RunDirectory(config.run_dir), stored.progress
    limit = "steps" if progress.env_steps >= config.steps else "stop_return"
    log.info(
        "%s has reached its %s. To train on, raise that or choose another run_dir.", directory.path, limit
    )
    if directory.summary().get("status") != "finished":
        directory.end(_summary("finished", progress, started, None))
    if seconds := linger_seconds(config, local_actors):
        with (
            closing(open_hub(listen_address(config, local_actors), config, stored.spaces)) as hub,
            closing(Exporter(LEARNER_METRICS, config.metrics_host, config.metrics_port)) as exporter,
        ):
            exporter.figures = {
                name: getattr(progress, name) for name in ("env_steps", "updates", "episodes")
            }
            exporter.figures |= {"target_steps": config.steps, "run_finished": 1}
            exporter.is_ready = True
            turn_away(hub, seconds, lambda: stop.signal is not None)
    return Run(directory.path, directory.summary())


class _Closes(Protocol):
    def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closes)


class _Start:
    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        directory: RunDirectory,
        stop: StopRequest,
        resources: ExitStack,
        local_actors: bool,
    ) -> None:
        self._config, self._spaces = config, spaces
        self._directory = directory
        self._stop = stop
        self._resources = resources
        self._local_actors = config.actors if local_actors else 0
        self._is_over = False
        self._hub = self._hold(open_hub(listen_address(config, local_actors), config, spaces))
        metrics = declared(ALGORITHMS[config.algorithm].metrics)
        self._exporter = self._hold(
            Exporter(LEARNER_METRICS | metrics, config.metrics_host, config.metrics_port)
        )
        self._exporter.stall_seconds = config.stall_seconds
        resources.enter_context(directory.advertising(self._exporter.url))
        self._launcher = self._hold(Launcher())
        # First, so that the actors start up while this process imports torch.
        keys = str(ActorKeys.read(config.keys).directory) if config.keys and local_actors else None
        learner = str(self._hub.address.from_this_machine())
        options = ActorOptions(learner, keys, config.metrics_host, config.actor_metrics_port)
        self._launcher.start(self._local_actors, options, quiet=True)

    def run(self, stored: Checkpoint | None, started: float, display: Display | None) -> Run:
        config, spaces = self._config, self._spaces
        hardware = self._resources.enter_context(
            taking_hardware(config, self._local_actors, lambda: self._stop.signal is not None)
        )
        model = self._hold(Model(config, spaces, hardware, stored, self._directory.replay.read))
        progress = model.progress
        progress.starts += 1
        require_judgeable(model.policy_snapshot())
        archivist = self._hold(Archivist(config, spaces)) if config.record else None
        appraiser = self._hold(Appraiser(self._directory.appraisal))
        saver = Saver(
            self._directory, config.checkpoint_seconds, model.snapshot, model.archive, appraiser.submit
        )
        saver.save()  # before any actor has its seeds, so that no later start deals the same ones
        self._directory.begin(config)
        self._announce(progress, hardware)
        fleet = Fleet(self._hub, config, spaces, progress.starts, archivist)
        reporter = self._hold(
            Reporter(
                config, progress, fleet, self._exporter, display, appraiser, lambda: self._figures(saver)
            )
        )
        reporter.report()
        self._exporter.is_ready = True
        steps_before = progress.env_steps
        failure: RunError | None = None
        try:
            learn(config, model, fleet, reporter, saver, lambda: self._must_stop(fleet))
        except (ActorsLost, Diverged) as error:
            failure = error
        rate = (progress.env_steps - steps_before) / (time.monotonic() - (fleet.first_credit_at or 0.0))
        status = "failed" if failure else "finished" if is_finished(config, progress) else "interrupted"
        fleet.close_books()
        reporter.report(last=True)
        pulse.rest()
        if status != "finished":  # actors started by hand wait for the learner to come back
            self._launcher.terminate()
        if isinstance(failure, Diverged):
            saver.save_best()
        else:
            saver.save()
        if status == "finished":  # only now: had the save failed, the next learner would need the actors
            self._is_over = True
            fleet.dismiss()
        self._launcher.close(GRACE_SECONDS)
        if status == "finished":
            appraiser.finish(lambda: self._stop.signal is not None)
            reporter.report()
        evaluated = {name: value for name, value in fleet.figures().items() if name in _EVALUATED}
        evaluated |= appraiser.latest
        self._directory.end(_summary(status, progress, started, rate) | evaluated)
        if status == "finished" and not progress.updates:
            log.warning("The run ended before its first update, so its policy is untrained. Raise steps.")
        run = Run(self._directory.path, self._directory.summary())
        if failure:
            raise failure
        if status == "interrupted" and self._stop.signal:
            raise Interrupted(self._stop.signal, run)
        seconds = linger_seconds(config, bool(self._local_actors))
        turn_away(self._hub, seconds, lambda: self._stop.signal is not None)
        return run

    def _hold(self, resource: Closable) -> Closable:
        return self._resources.enter_context(closing(resource))

    def _figures(self, saver: Saver) -> Figures:
        return {
            "run_finished": int(self._is_over),
            "actor_restarts": self._launcher.restarts,
            **saver.figures(),
        }

    def _must_stop(self, fleet: Fleet) -> bool:
        if self._stop.signal:
            return True
        self._launcher.supervise()
        if statuses := self._launcher.last_statuses:
            all_lost = len(self._launcher.final_statuses) == self._local_actors and fleet.size == 0
            if all_lost or (self._config.deterministic and fleet.first_credit_at is None):
                fleet.serve(0.0)  # their last words
                what = "Every actor has stopped" if all_lost else "A deterministic run needs all its actors"
                raise ActorsLost(
                    f"{what}: one {describe_exit(statuses[-1])}. The run is saved in {self._directory.path}.",
                    fleet.intake.first_failure,
                )
        return False

    def _announce(self, progress: Progress, hardware: Hardware) -> None:
        config = self._config
        opening = f"Resuming at step {progress.env_steps:,}" if progress.starts > 1 else "Starting"
        log.info(
            "%s: %s on %s (%s), in %s", opening, config.algorithm, config.env, hardware.device, config.run_dir
        )
        metrics = f", metrics at {self._exporter.url}" if self._exporter.url else ""
        log.info("Listening on %s%s", self._hub.address, metrics)


def _summary(
    status: str, progress: Progress, started: float, steps_per_second: float | None
) -> dict[str, Any]:
    return {
        "status": status,
        "env_steps": progress.env_steps,
        "updates": progress.updates,
        "episodes": progress.episodes,
        "mean_return": progress.mean_return,
        "wall_seconds": time.monotonic() - started,
        "steps_per_second": steps_per_second or 0.0,
    }
