"""One start of a learner on a run: takes what it needs, learns, and leaves everything in order."""

import logging
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from distrl.algorithms import ALGORITHMS
from distrl.core.errors import RunError
from distrl.core.interfaces import Hardware
from distrl.core.spaces import Spaces
from distrl.runtime.config.resolution import Request
from distrl.runtime.config.schema import Config
from distrl.runtime.config.sources import Given
from distrl.runtime.fleet import Fleet, turn_away
from distrl.runtime.hardware import taking_hardware
from distrl.runtime.judging.appraiser import Appraiser, require_judgeable
from distrl.runtime.judging.archivist import Archivist
from distrl.runtime.launcher import Launcher
from distrl.runtime.learner import is_finished, learn
from distrl.runtime.model import Diverged, Model
from distrl.runtime.progress import Progress
from distrl.runtime.reporter import Display, Reporter
from distrl.runtime.signals import StopRequest
from distrl.runtime.storage.checkpoint import Checkpoint
from distrl.runtime.storage.directory import RunDirectory
from distrl.runtime.storage.saver import Saver
from distrl.telemetry.catalog import LEARNER_METRICS, declared
from distrl.telemetry.prometheus import Exporter
from distrl.transport.address import Address
from distrl.transport.hub import Hub

log = logging.getLogger(__name__)

_LEARNER_PORT = 5555
_ACTOR_GRACE_SECONDS = 2.0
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
    with StopRequest() as stop, directory.claimed(), ExitStack() as resources:
        stored = directory.resume_point()
        config = request.resumed(stored.config, stored.spaces) if stored else request.new_run
        if stored and is_finished(config, stored.progress):
            return _already_finished(config, stored.progress, local_actors, started)
        try:
            return _Start(config, directory, stop, resources, local_actors).run(
                stored.spaces if stored else request.spaces, stored, started, display
            )
        except OSError as error:
            raise RunError(f"The run in {directory.path} cannot go on: {error}.") from None


def _already_finished(config: Config, progress: Progress, local_actors: bool, started: float) -> Run:
    directory = RunDirectory(config.run_dir)
    limit = "steps" if progress.env_steps >= config.steps else "stop_return"
    log.info(
        "%s has reached its %s. To train on, raise that or choose another run_dir.", directory.path, limit
    )
    if directory.summary().get("status") != "finished":
        directory.end(_summary("finished", progress, started, None))
    if not local_actors:
        with closing(Hub(_listen_address(config, local_actors))) as hub:
            turn_away(hub)
    return Run(directory.path, directory.summary())


class _Closes(Protocol):
    def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closes)


class _Start:
    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        stop: StopRequest,
        resources: ExitStack,
        local_actors: bool,
    ) -> None:
        self._config = config
        self._directory = directory
        self._stop = stop
        self._resources = resources
        self._local_actors = config.actors if local_actors else 0
        self._hub = self._hold(Hub(_listen_address(config, local_actors)))
        metrics = declared(ALGORITHMS[config.algorithm].metrics)
        self._exporter = self._hold(
            Exporter(LEARNER_METRICS | metrics, config.metrics_host, config.metrics_port)
        )
        self._launcher = self._hold(Launcher())
        # First, so that the actors start up while this process imports torch.
        learner, first_port = self._hub.address.from_this_machine(), config.actor_metrics_port
        self._launcher.start(self._local_actors, learner, config.metrics_host, first_port, quiet=True)

    def run(self, spaces: Spaces, stored: Checkpoint | None, started: float, display: Display | None) -> Run:
        config = self._config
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
        reporter = self._hold(Reporter(config, progress, fleet, self._exporter, display, appraiser))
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
        if status == "finished":
            fleet.dismiss()
        else:  # actors started by hand wait for the learner to come back
            self._launcher.terminate()
        if isinstance(failure, Diverged):
            saver.save_best()
        else:
            saver.save()
        self._launcher.close(_ACTOR_GRACE_SECONDS)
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
        return run

    def _hold(self, resource: Closable) -> Closable:
        return self._resources.enter_context(closing(resource))

    def _must_stop(self, fleet: Fleet) -> bool:
        statuses = self._launcher.exit_statuses()
        if statuses and not self._stop.signal:
            fleet.serve(0.0)  # their last words
            all_lost = len(statuses) == self._local_actors and fleet.size == 0
            if all_lost or (self._config.deterministic and fleet.first_credit_at is None):
                what = "Every actor has stopped" if all_lost else "A deterministic run needs all its actors"
                message = f"{what} (exit statuses {statuses}). The run is saved in {self._directory.path}."
                raise ActorsLost(message, fleet.intake.first_failure)
        return self._stop.signal is not None

    def _announce(self, progress: Progress, hardware: Hardware) -> None:
        config = self._config
        opening = f"Resuming at step {progress.env_steps:,}" if progress.starts > 1 else "Starting"
        log.info(
            "%s: %s on %s (%s), in %s", opening, config.algorithm, config.env, hardware.device, config.run_dir
        )
        metrics = f", metrics at {self._exporter.url}" if self._exporter.url else ""
        log.info("Listening on %s%s", self._hub.address, metrics)
        if not self._hub.address.is_loopback:
            log.warning("Whoever can reach %s can join this run. Use a network you trust.", self._hub.address)


def _listen_address(config: Config, local_actors: bool) -> Address:
    if config.listen:
        return Address.parse(config.listen)
    return Address("127.0.0.1", 0 if local_actors else _LEARNER_PORT)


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
