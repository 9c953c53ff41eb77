"""Builds a learner's parts, runs its loop, and shuts everything down in order."""

import functools
import logging
import math
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from distrl.actor.launcher import GRACE_SECONDS, ActorOptions, Launcher, describe_exit
from distrl.agent.call_trust import require_trusted_calls
from distrl.agent.code_digest import module_digests
from distrl.agent.data_digest import DataFiles
from distrl.agent.provenance import demonstrations_digest
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.config.script_keys import script_code
from distrl.core import heartbeat
from distrl.core.consent import save_consent
from distrl.core.errors import RunError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.machine import keep_freed_memory
from distrl.core.ranks import RankLost
from distrl.envs.batched import BatchedSimulator
from distrl.learner.demonstrations.cloning import use_demonstrations
from distrl.learner.distributed.batches import RankReceiver
from distrl.learner.distributed.coordinator import RankCoordinator
from distrl.learner.distributed.saving import ReplayShares
from distrl.learner.episode_writer import EpisodeWriter
from distrl.learner.evaluator import Evaluator
from distrl.learner.hardware import on_simulators_device, using_hardware
from distrl.learner.loop import learn
from distrl.learner.outcome import ActorsLost, Interrupted, Run, is_finished, is_over, summarize
from distrl.learner.policies import PoliciesState, needs_policies_state
from distrl.learner.receiver import Receiver
from distrl.learner.reporter import Callback, Display, Reporter, open_exporter, rank_metric_values
from distrl.learner.resident import ResidentActor
from distrl.learner.resuming import ResumePoint
from distrl.learner.run_writer import RunWriter
from distrl.learner.server import ActorServer, answer_late_actors, linger_seconds, open_server
from distrl.learner.state import Diverged, PendingUpdates, RunState, TrainState
from distrl.learner.steering import Orders, Steering
from distrl.telemetry.catalog import MetricValues
from distrl.transport.server import Server

log = logging.getLogger(__name__)


class Learner:
    """One start of a learner on a run. Everything that it opens is closed by `resources`."""

    def __init__(
        self,
        start: ResumePoint,
        directory: RunDirectory,
        coordinator: RankCoordinator,
        resources: ExitStack,
        local_actors: bool,
        callback: Callback | None,
        started: float,
        simulator: BatchedSimulator | None = None,
        demonstrations: Fragment | None = None,
    ) -> None:
        """Opens the sockets and starts the actors, so that those start up while `run` imports torch.

        With a `simulator`, the only actor is in this process, and there is no socket for others.
        """
        config, spaces, stored = start
        if stored:  # the actors will trust this learner
            require_trusted_calls(config, stored.progress.calls.methods)
        self._start, self._config, self._directory, self._started = start, config, directory, started
        self._coordinator, self._resources, self._callback = coordinator, resources, callback
        rank_info = coordinator.rank_info
        self._local_actors = rank_info.share(config.actors) if local_actors and not simulator else 0
        self._simulator, self._demonstrations = simulator, demonstrations
        self._linger_seconds = linger_seconds(config, local_actors)
        self._is_finished = False
        self._writer: RunWriter | None = None  # only rank 0 has one
        # Before any actor starts, since its environment may write to a file.
        self._data = DataFiles(config, started, stored.progress.data_digests if stored else None)
        keep_freed_memory()  # before the first thread starts
        self._server: Server | None = None
        if not simulator:
            self._server = resources.enter_context(
                closing(open_server(config, spaces, local_actors, rank_info))
            )
        self._exporter = resources.enter_context(closing(open_exporter(config, rank_info)))
        self._exporter.stall_seconds = config.stall_seconds
        if coordinator.is_first:
            resources.enter_context(directory.publishing_url(self._exporter.url))
        self._launcher = resources.enter_context(closing(Launcher()))
        if local_actors and self._server:
            self._start_actors(self._server)
        self._code = module_digests(config)

    def run(self, code_digest: str, display: Display | None, orders: Orders | None = None) -> Run:
        config, coordinator, enter = self._config, self._coordinator, self._resources.enter_context
        ranks, rank_info = coordinator.ranks, coordinator.rank_info
        placed = on_simulators_device(config, self._simulator)
        hardware = enter(using_hardware(placed, self._local_actors, coordinator.must_stop, rank_info, ranks))
        state = enter(closing(self._restored_state(hardware)))
        save_consent(config.plain())
        progress = state.progress
        progress.starts += 1
        progress.code_digest = code_digest
        if isinstance(state, TrainState):
            use_demonstrations(config, state, self._demonstrations, ranks, coordinator.must_stop)
        self._demonstrations = None
        if progress.version or config.cloning_updates == 0:
            progress.demonstrations_digest = demonstrations_digest(config) or progress.demonstrations_digest
        pending = PendingUpdates(state)
        self._shares = shares = ReplayShares(ranks, state)
        with shares.serving():
            if coordinator.is_first:
                is_signalled = coordinator.is_signalled
                self._writer = RunWriter(
                    config, self._directory, state, shares, pending, self._data, self._resources, is_signalled
                )
        writer = self._writer
        saver, episodes = (writer.saver, writer.episodes) if writer else (None, None)
        ranks.gather_ints()  # no rank gives seeds to its actors before this start is saved
        self._announce(progress, hardware.device)

        actors, receiver = self._open_actors(state, hardware, episodes)
        enter(closing(receiver))
        evaluator = Evaluator(config, state, pending, actors, ranks, saver)
        reporter = Reporter(
            config,
            progress,
            pending,
            actors,
            self._exporter,
            display,
            self._callback,
            directory=self._directory if writer else None,
            ope=writer.ope if writer else None,
            more_metric_values=lambda: self._metric_values(progress) | evaluator.metric_values,
        )
        enter(closing(reporter))
        if saver:
            saver.restorers += [one.restore for one in (reporter, episodes) if one]
        steering = None
        if orders and writer:
            steering = Steering(orders, config, state, pending, receiver, evaluator, writer)
        reporter.report()
        self._exporter.is_ready = True

        steps_before, clock_zero = progress.env_steps, time.monotonic() - progress.run_seconds
        failure: RunError | None = None
        try:
            with ranks.sharing_failures():
                must_stop = functools.partial(self._must_stop, actors, receiver)
                save = self._save_if_due
                learn(config, state, pending, receiver, evaluator, reporter, save, must_stop, steering)
                pending.read()
        except (ActorsLost, Diverged, RankLost) as error:
            failure = error
            with suppress(Diverged):  # the first error is the one to show, but nothing unchecked is saved
                pending.read()
        if isinstance(failure, ActorsLost):
            _take_back_calls(progress)
        has_all_ranks = failure is None
        if not (failure or progress.updates) and config.steps and is_over(config, progress):
            failure = _untrained(config, progress, self._directory.path)
        receiver.close()

        status = "failed" if failure else self._status(progress)
        self._shut_down(status, actors, reporter, has_all_ranks)
        seconds = clock_zero + progress.run_seconds - (reporter.began_at or 0.0)  # to the last update
        rate = (progress.env_steps - steps_before) / max(seconds, 1e-9)
        return self._end(summarize(status, progress, self._started, rate), failure)

    def _open_actors(
        self, state: RunState, hardware: Hardware, episodes: EpisodeWriter | None
    ) -> tuple[ActorServer | ResidentActor, Receiver | ResidentActor]:
        (config, spaces, _), ranks, starts = self._start, hardware.ranks, state.progress.starts
        if self._simulator:
            assert isinstance(state, TrainState)
            resident = ResidentActor(config, spaces, self._simulator, state, hardware, episodes)
            return resident, resident
        assert self._server
        rank_info = self._coordinator.rank_info
        actors = ActorServer(self._server, config, spaces, starts, episodes, rank_info, self._code)
        if ranks.size > 1:
            return actors, RankReceiver(actors, state.prepare, ranks, state.is_sharded)
        return actors, Receiver(actors, state.prepare)

    def _start_actors(self, server: Server) -> None:
        config, rank_info = self._config, self._coordinator.rank_info
        port = config.actor_metrics_port
        port = port and rank_info.port(port, "actor_metrics_port", math.ceil(config.actors / rank_info.size))
        host_actors = self._local_actors * rank_info.local_size
        options = ActorOptions(
            str(server.private_address),
            server.private_keys,
            config.metrics_host,
            port,
            host_actors=host_actors,
        )
        self._launcher.start(self._local_actors, options, quiet=True, code=script_code(config))

    def _restored_state(self, hardware: Hardware) -> RunState:
        from distrl.learner.distributed.restoring import ReplayLoader  # imports torch

        config, spaces, stored = self._start
        if needs_policies_state(config):
            return PoliciesState(config, spaces, hardware, stored, self._directory.replay_shares)
        loader = ReplayLoader(hardware.ranks, self._directory)
        return TrainState(config, spaces, hardware, stored, loader.blocks, loader.own_state)

    def _save_if_due(self) -> None:
        with self._shares.serving():
            if self._writer:
                self._writer.save_if_due()

    def _announce(self, progress: Progress, device: str) -> None:
        config, rank_info, path = self._config, self._coordinator.rank_info, self._directory.path
        opening = f"Resuming at step {progress.env_steps:,}" if progress.starts > 1 else "Starting"
        if config.init_from and progress.starts == 1:
            opening += f" from the weights of {config.init_from}"
        device += f", {rank_info.size} ranks" if rank_info.size > 1 else ""
        if self._coordinator.is_first:
            log.info("%s: %s on %s (%s), in %s", opening, config.algorithm, config.env, device, path)
        metrics = f", metrics at {self._exporter.url}" if self._exporter.url else ""
        who = f"Rank {rank_info.rank} is listening" if rank_info.size > 1 else "Listening"
        if self._server:
            log.info("%s on %s%s", who, self._server.address or "a private local socket", metrics)
        elif self._simulator:
            log.info(
                "Stepping %d environments on %s%s", config.envs_per_actor, self._simulator.device, metrics
            )

    def _metric_values(self, progress: Progress) -> MetricValues:
        return {
            "run_finished": int(self._is_finished),
            "env_calls": progress.calls.count,
            "actor_restarts": self._launcher.restarts,
            **rank_metric_values(self._coordinator.rank_info),
            **(self._writer.saver.metric_values() if self._writer else {}),
        }

    def _must_stop(self, actors: ActorServer | ResidentActor, receiver: Receiver | ResidentActor) -> bool:
        """True after a signal or an error in the callback. Raises `ActorsLost` if too few actors are left."""
        if self._coordinator.must_stop() or (self._callback and self._callback.error is not None):
            return True
        if isinstance(actors, ResidentActor):
            return False
        self._launcher.supervise()
        statuses = self._launcher.last_statuses
        cause = f"one {describe_exit(statuses[-1])}" if statuses else "one has left"
        if self._config.deterministic and (statuses or actors.has_lost_required_actor):
            message = (
                f"A deterministic run needs all its actors: {cause}. {self._saved()}. It can be resumed, "
                "but only a new run repeats bit for bit."
            )
        elif statuses and len(self._launcher.final_statuses) == self._local_actors and actors.size == 0:
            message = f"Every actor has stopped: {cause}. {self._saved()}."
        else:
            return False
        receiver.close()
        actors.serve()  # to receive the errors that they sent
        raise ActorsLost(message, actors.stats.first_failure)

    def _saved(self) -> str:
        return "The run is saved" + (f" in {self._directory.path}" if self._coordinator.is_first else "")

    def _status(self, progress: Progress) -> str:
        if is_finished(self._config, progress):
            return "finished"
        if self._callback and self._callback.error is not None:
            return "failed"
        return "stopped" if self._callback and self._callback.returned_true else "interrupted"

    def _shut_down(
        self, status: str, actors: ActorServer | ResidentActor, reporter: Reporter, has_all_ranks: bool
    ) -> None:
        """Writes the last row and checkpoint, and ends the actors."""
        writer = self._writer
        actors.discard_queued()
        reporter.report(last=True)
        heartbeat.pause()
        if status != "finished":  # actors started by hand wait for the learner to come back
            self._launcher.terminate()
        with self._shares.serving() if has_all_ranks else nullcontext():
            if writer:
                writer.save_last()
        if status != "failed":
            self._coordinator.ranks.gather_ints()  # a launcher may kill all ranks as soon as one has ended
        if status == "finished":  # only now: had the save failed, the next learner would need the actors
            self._is_finished = True
            actors.send_finish()
        self._launcher.close(GRACE_SECONDS)
        if writer:
            writer.save_if_data_changed()  # environments may write as they close
        if status == "finished":
            if writer:
                writer.ope.finish(self._coordinator.is_signalled)
            reporter.report()

    def _end(self, summary: dict[str, Any], failure: RunError | None) -> Run:
        """Writes the summary, and returns the run or raises what has stopped it."""
        coordinator, directory, writer = self._coordinator, self._directory, self._writer
        if writer:
            writer.write_summary(summary)
        if failure:
            raise failure
        is_done = summary["status"] == "finished"
        summary = directory.summary() if writer else summary
        if is_done and self._server:
            answer_late_actors(self._server, self._linger_seconds, coordinator.is_signalled)
        elif coordinator.signal and not is_done:
            raise Interrupted(coordinator.signal, Run(directory.path, summary), directory.resuming_command)
        if writer and writer.episodes:
            writer.episodes.require_complete()
        return Run(directory.path, summary)


def _take_back_calls(progress: Progress) -> None:
    """A call that has made the environments fail would do so again each time that the run resumes."""
    if (suspects := progress.calls.between(progress.working_calls)).count:
        progress.note_call(progress.calls.between(0, progress.working_calls))
        progress.measured_calls = min(progress.measured_calls, progress.working_calls)
        log.warning(
            "No episode has ended since the call of %s, so the run is saved without it and any later ones.",
            suspects.root[0].method,
        )


def _untrained(config: Config, progress: Progress, directory: Path) -> RunError:
    warmup = getattr(config.algorithm_settings, "warmup_steps", None)
    return RunError(
        f"The run reached its steps ({progress.env_steps:,}) before its first update, so its policy is "
        f"{'unchanged' if config.init_from else 'untrained'}. Raise steps"
        + (f" beyond warmup_steps ({warmup:,})" if warmup else "")
        + f", and it goes on from where it is saved in {directory}."
    )
