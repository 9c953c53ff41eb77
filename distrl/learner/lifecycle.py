"""One start of a learner on a run: takes what it needs, learns, and leaves everything in order."""

import functools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from distrl.actor.launcher import GRACE_SECONDS, ActorOptions, Launcher, describe_exit
from distrl.agent.code_digest import module_digests
from distrl.agent.data_digest import DataFiles
from distrl.agent.provenance import sources_digest
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.checkpoint.room import WaitForRoom
from distrl.checkpoint.saver import Saver
from distrl.config.schema import Config
from distrl.core import heartbeat
from distrl.core.consent import remember
from distrl.core.errors import RunError
from distrl.core.interfaces import Hardware
from distrl.core.machine import keep_freed_memory
from distrl.core.ranks import RankLost
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays
from distrl.envs.recipe import find_recipe
from distrl.learner.callback import Callback
from distrl.learner.distributed.batches import RankReceiver
from distrl.learner.distributed.broadcast import relayed
from distrl.learner.distributed.coordinator import RankCoordinator
from distrl.learner.episode_writer import EpisodeWriter
from distrl.learner.evaluator import Evaluator, is_evaluated
from distrl.learner.hardware import taking_hardware
from distrl.learner.listening import linger_seconds, open_server, own_actors_access, turn_away
from distrl.learner.loop import is_finished, is_over, learn
from distrl.learner.outcome import ActorsLost, Interrupted, Run, summarize
from distrl.learner.pending import PendingUpdates
from distrl.learner.receiver import Receiver
from distrl.learner.reporter import Display, Reporter, open_exporter, rank_figures
from distrl.learner.server import ActorServer
from distrl.learner.state import Diverged, TrainState
from distrl.ope.background import BackgroundOPE, require_judgeable
from distrl.telemetry.catalog import Figures

log = logging.getLogger(__name__)

_ROOM_SECONDS = 60.0  # that the last writes wait on a full disk


class _Closes(Protocol):
    def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closes)


class Learner:
    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        directory: RunDirectory,
        coordinator: RankCoordinator,
        resources: ExitStack,
        local_actors: bool,
        callback: Callback | None,
        data: DataFiles,
    ) -> None:
        self._config, self._spaces, self._data = config, spaces, data
        self._directory = directory
        self._coordinator, place = coordinator, coordinator.place
        self._resources, self._callback = resources, callback
        self._local_actors = place.share(config.actors) if local_actors else 0
        self._linger_seconds = linger_seconds(config, local_actors)
        self._is_over = False
        self._saver: Saver | None = None
        self._background_ope: BackgroundOPE | None = None
        # The other ranks wait for rank 0 no longer than `stall_seconds`.
        self._room = WaitForRoom(min(_ROOM_SECONDS, config.stall_seconds / 2), coordinator.is_signalled)
        keep_freed_memory()  # before the first thread starts
        self._server = self._hold(open_server(config, spaces, local_actors, place))
        self._exporter = self._hold(open_exporter(config, place))
        self._exporter.stall_seconds = config.stall_seconds
        if coordinator.is_first:
            resources.enter_context(directory.advertising(self._exporter.url))
        self._launcher = self._hold(Launcher())
        # First, so that the actors start up while this process imports torch.
        learner, keys = own_actors_access(self._server) if local_actors else ("", None)
        port = config.actor_metrics_port
        port = port and place.port(port, "actor_metrics_port", math.ceil(config.actors / place.size))
        host_actors = self._local_actors * place.local_size
        options = ActorOptions(learner, keys, config.metrics_host, port, host_actors=host_actors)
        self._launcher.start(self._local_actors, options, quiet=True, recipe=find_recipe(config.env))
        self._code = module_digests(config)

    def run(
        self, stored: Checkpoint | None, code_digest: str, started: float, display: Display | None
    ) -> Run:
        config, spaces = self._config, self._spaces
        coordinator, ranks = self._coordinator, self._coordinator.ranks
        hardware = self._resources.enter_context(
            taking_hardware(config, self._local_actors, coordinator.must_stop, coordinator.place, ranks)
        )
        state = self._hold(TrainState(config, spaces, hardware, stored, self._stored_blocks))
        remember(config.plain())
        progress = state.progress
        progress.starts += 1
        progress.code_digest = code_digest
        pending = PendingUpdates(state)
        episode_writer = self._begin_directory(state, pending) if coordinator.is_first else None
        ranks.poll()  # no rank deals seeds before this start is saved
        self._announce(progress, hardware)
        actors = ActorServer(
            self._server, config, spaces, progress.starts, episode_writer, ranks.rank, ranks.size, self._code
        )
        receiver = self._hold(
            RankReceiver(actors, state.prepare, ranks, state.parts.algorithm.demand())
            if ranks.size > 1
            else Receiver(actors, state.prepare)
        )
        evaluator = Evaluator(config, state, pending, actors, ranks, self._saver)
        logs = self._directory if coordinator.is_first else None
        reporter = self._hold(
            Reporter(
                config,
                progress,
                pending,
                actors,
                self._exporter,
                display,
                self._background_ope,
                logs,
                lambda: self._figures() | evaluator.figures,
                self._callback,
            )
        )
        if self._saver:
            self._saver.restorers += [one.restore for one in (reporter, episode_writer) if one]
        reporter.report()
        self._exporter.is_ready = True
        steps_before, clock_zero = progress.env_steps, time.monotonic() - progress.run_seconds
        failure: RunError | None = None
        try:
            with ranks.explaining():
                must_stop = functools.partial(self._must_stop, actors, receiver)
                learn(
                    config,
                    state,
                    pending,
                    receiver,
                    evaluator,
                    reporter,
                    self._saver,
                    must_stop,
                    self._wants_stop,
                )
                pending.read()
        except (ActorsLost, Diverged, RankLost) as error:
            failure = error
            with suppress(Diverged):  # the first error is the one to show, but nothing unchecked is saved
                pending.read()
        if not (failure or progress.updates) and is_over(config, progress):
            failure = _untrained(config, progress, self._directory.path)
        receiver.close()
        status = "failed" if failure else self._status(progress)
        self._wind_up(status, state, actors, reporter)
        seconds = clock_zero + progress.run_seconds - (reporter.began_at or 0.0)  # to the last update
        rate = (progress.env_steps - steps_before) / max(seconds, 1e-9)
        summary = summarize(status, progress, started, rate)
        if coordinator.is_first:
            self._end_directory(summary | (self._background_ope.final if self._background_ope else {}), state)
            summary = self._directory.summary()
        if failure:
            raise failure
        if status != "finished" and coordinator.signal:
            raise Interrupted(
                coordinator.signal, Run(self._directory.path, summary), self._directory.resuming_command
            )
        if status == "finished":
            turn_away(self._server, self._linger_seconds, coordinator.is_signalled)
        if episode_writer:
            episode_writer.require_whole()
        return Run(self._directory.path, summary)

    def _status(self, progress: Progress) -> str:
        if is_finished(self._config, progress):
            return "finished"
        if self._callback and self._callback.wants_stop:
            return "stopped" if self._callback.error is None else "failed"
        return "interrupted"

    def _stored_blocks(self, numbers: range, like: Arrays) -> Iterator[Arrays]:
        return relayed(self._coordinator.ranks, self._directory.replay.read(numbers, like))

    def _begin_directory(self, state: TrainState, pending: PendingUpdates) -> EpisodeWriter | None:
        config = self._config
        require_judgeable(state.policy_snapshot())
        self._directory.recover()
        episode_writer = (
            self._hold(EpisodeWriter(config, state.parts, self._directory)) if config.record else None
        )
        self._background_ope = self._hold(BackgroundOPE(self._directory.appraisal))
        self._saver = self._hold(
            Saver(
                self._directory,
                config.checkpoint_seconds,
                functools.partial(self._snapshot, state.progress, pending),
                state.archive,
                self._background_ope.submit,
                is_evaluated(config, state.progress),
            )
        )
        pending.on_checked = self._saver.note_update
        self._saver.save()  # before any actor has its seeds, so that no later start deals the same ones
        self._directory.note_sources(sources_digest(state.progress))
        self._directory.begin(config)
        return episode_writer

    def _snapshot(self, progress: Progress, pending: PendingUpdates) -> Checkpoint:
        progress.data_digests = self._data.digests()
        return pending.snapshot()

    def _wind_up(self, status: str, state: TrainState, actors: ActorServer, reporter: Reporter) -> None:
        actors.close_books()
        reporter.report(last=True)
        heartbeat.rest()
        if status != "finished":  # actors started by hand wait for the learner to come back
            self._launcher.terminate()
        self._save_last(state)
        if status != "failed":
            self._coordinator.ranks.poll()  # a launcher may kill all ranks as soon as one has ended
        if status == "finished":  # only now: had the save failed, the next learner would need the actors
            self._is_over = True
            actors.dismiss()
        self._launcher.close(GRACE_SECONDS)
        if self._saver and state.is_whole and self._data.digests() != state.progress.data_digests:
            self._save_last(state)  # environments wrote as they closed
        if status == "finished":
            if self._background_ope:
                self._background_ope.finish(self._coordinator.is_signalled)
            reporter.report()

    def _save_last(self, state: TrainState) -> None:
        if self._saver and state.is_whole:
            self._saver.save(self._room.should_retry)
        elif saver := self._saver:
            self._room.until_written(lambda: saver.save_best(state.progress.version))

    def _end_directory(self, summary: dict[str, Any], state: TrainState) -> None:
        if self._directory.is_lost():
            self._save_last(state)
        if state.is_whole:
            self._room.until_written(lambda: self._directory.note_sources(sources_digest(state.progress)))
        self._room.until_written(lambda: self._directory.end(summary))

    def _hold(self, resource: Closable) -> Closable:
        return self._resources.enter_context(closing(resource))

    def _figures(self) -> Figures:
        return {
            "run_finished": int(self._is_over),
            "actor_restarts": self._launcher.restarts,
            **rank_figures(self._coordinator.place),
            **(self._saver.figures() if self._saver else {}),
        }

    def _wants_stop(self) -> bool:
        return bool(self._callback and self._callback.wants_stop and self._callback.error is None)

    def _must_stop(self, actors: ActorServer, receiver: Receiver) -> bool:
        if self._coordinator.must_stop() or (self._callback and self._callback.error is not None):
            return True
        self._launcher.supervise()
        statuses = self._launcher.last_statuses
        cause = f"one {describe_exit(statuses[-1])}" if statuses else "one has left"
        if self._config.deterministic and (statuses or actors.has_lost_a_turn):
            message = (
                f"A deterministic run needs all its actors: {cause}. {self._saved()}. It can be resumed, "
                "but only a new run repeats bit for bit."
            )
        elif statuses and len(self._launcher.final_statuses) == self._local_actors and actors.size == 0:
            message = f"Every actor has stopped: {cause}. {self._saved()}."
        else:
            return False
        receiver.close()
        actors.serve()  # their last words
        raise ActorsLost(message, actors.stats.first_failure)

    def _saved(self) -> str:
        return "The run is saved" + (f" in {self._directory.path}" if self._coordinator.is_first else "")

    def _announce(self, progress: Progress, hardware: Hardware) -> None:
        config = self._config
        opening = f"Resuming at step {progress.env_steps:,}" if progress.starts > 1 else "Starting"
        if config.init_from and progress.starts == 1:
            opening += f" from the weights of {config.init_from}"
        place = self._coordinator.place
        device = hardware.device + (f", {place.size} ranks" if place.size > 1 else "")
        if self._coordinator.is_first:
            log.info(
                "%s: %s on %s (%s), in %s",
                opening,
                config.algorithm,
                config.env,
                device,
                self._directory.path,
            )
        metrics = f", metrics at {self._exporter.url}" if self._exporter.url else ""
        who = f"Rank {place.rank} is listening" if place.size > 1 else "Listening"
        log.info("%s on %s%s", who, self._server.address or "a private local socket", metrics)


def _untrained(config: Config, progress: Progress, directory: Path) -> RunError:
    warmup = getattr(config.algorithm_settings, "warmup_steps", None)
    return RunError(
        f"The run reached its steps ({progress.env_steps:,}) before its first update, so its policy is "
        f"{'unchanged' if config.init_from else 'untrained'}. Raise steps"
        + (f" beyond warmup_steps ({warmup:,})" if warmup else "")
        + f", and it goes on from where it is saved in {directory}."
    )
