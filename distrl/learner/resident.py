"""An actor in the learner's process, for a simulator of tensors. It takes turns with the updates."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from distrl.actor.rollout import BaseRollout, Rollout
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.call_history import NO_CALLS, CallHistory
from distrl.config.schema import Config
from distrl.core.arrays import is_tensor
from distrl.core.errors import DistrlError
from distrl.core.fragment import Fragment, merge
from distrl.core.interfaces import Hardware
from distrl.core.parameters import Parameters
from distrl.core.rank_batches import gather_fragments
from distrl.core.spaces import Spaces
from distrl.envs.batched import BatchedSimulator
from distrl.envs.seeding import seeded
from distrl.evaluation.episodes import evaluate_in_training
from distrl.learner.batch import Batch
from distrl.learner.episode_writer import EpisodeWriter
from distrl.learner.evaluation_queue import EvaluationQueue
from distrl.learner.ingest_stats import IngestStats
from distrl.learner.outcome import ActorsLost
from distrl.learner.server import actor_seed
from distrl.learner.state import TrainState
from distrl.learner.task_counter import TaskCounter
from distrl.telemetry.catalog import ACTOR_PHASES, MetricValues
from distrl.telemetry.stopwatch import Stopwatch
from distrl.transport.messages import Delivery, EvalRequest, EvalResult

log = logging.getLogger(__name__)


def divides_among_ranks(config: Config, spaces: Spaces, ranks: int) -> bool:
    """Resident actors hand no fragment to each other, so each must collect just its rank's share."""
    demand = AgentSpec(config, spaces, 1).algorithm.demand()
    if demand.max_lag is None or demand.fragments % ranks == 0:
        return True
    log.warning(
        "The actors run as processes of their own, which is slower, because a batch has %d fragments for %d "
        "ranks. Make the batch size a multiple of %d.",
        *(demand.fragments, ranks, ranks * demand.fragment_length * config.envs_per_actor),
    )
    return False


class ResidentActor:
    """Stands in for both the `ActorServer` and the `Receiver`. It has no socket and no thread."""

    size = 1

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        simulator: BatchedSimulator,
        state: TrainState,
        hardware: Hardware,
        episode_writer: EpisodeWriter | None,
    ) -> None:
        self.stats, self.evaluations = IngestStats(), EvaluationQueue()  # which stays empty
        self.first_credit_at: float | None = None
        self._config, self._spaces, self._simulator, self._state = config, spaces, simulator, state
        self._hardware, self._episode_writer = hardware, episode_writer
        self.counter, self._stopwatch = TaskCounter(hardware.ranks), Stopwatch(*ACTOR_PHASES)
        demand = state.parts.algorithm.demand()
        self._fragments = demand.fragments // (1 if demand.max_lag is None else hardware.ranks.size)
        self._resources, self._calls = ExitStack(), NO_CALLS

    def publish(self, parameters: Parameters) -> None:
        with self._ending_the_run():
            if self.first_credit_at is None:
                self._rollout = self._open_rollout()
                self._make_calls(self._calls)
                self.first_credit_at = time.monotonic()
            self._rollout.load(parameters)

    def set_calls(self, calls: CallHistory, first_version: int) -> None:
        """A call that fails is not noted, but may have changed the simulator in part."""
        if self.first_credit_at is not None:
            self._make_calls(calls.between(self._calls.count))
        self._calls = calls
        self.counter.note_calls(calls.count, first_version)

    def next_batch(self, timeout: float) -> Batch:
        with self._ending_the_run():
            own = [self._collect(is_last=not left) for left in reversed(range(self._fragments))]
        parts = own if self._state.is_sharded else gather_fragments(self._hardware.ranks, own)
        return self.counter.add(self._state.prepare(merge(parts)), own)

    def note_trained(self, batch: Batch) -> None:
        self.stats.note_trained(batch.own_steps)

    def wait_for_device(self) -> int:
        """No update may stay unchecked: the simulator would be blamed for the NaN of a policy."""
        return 0

    def evaluate(self, request: EvalRequest, is_awaited: bool) -> Future[EvalResult]:
        result = Future[EvalResult]()
        self._stopwatch.lap("wait")
        with self._ending_the_run():
            result.set_result(evaluate_in_training(self._config, self._spaces, request))
        self._stopwatch.lap("evaluate")
        return result

    def metric_values(self) -> MetricValues:
        recorded = {"recorded_episodes": self._episode_writer.episodes} if self._episode_writer else {}
        return {
            "actors_connected": 1,
            "actors_wanted": 1,
            "actor_resident": 1,
            **self.stats.metric_values(),
            **recorded,
        }

    def note_paused(self) -> None:
        pass

    def discard_queued(self) -> None:
        self.stats.discard_queued()

    def send_finish(self) -> None:
        pass

    def close(self) -> None:
        self._resources.close()

    def _open_rollout(self) -> BaseRollout:
        import torch  # a learner with actor processes starts them before this slow import

        from distrl.actor.tensor_rollout import TensorRollout, reason_for_arrays

        config, ranks = self._config, self._hardware.ranks
        device = torch.empty(0, device=self._hardware.device).device  # with its index, as a tensor has it
        seed = actor_seed(config, self._state.progress.starts, ranks.rank)
        self._resources.enter_context(seeded(seed))
        given = config, self._spaces, seed, self._stopwatch, ranks.rank / max(ranks.size - 1, 1)
        if reason := reason_for_arrays(config, self._state.parts):
            log.warning("Each step passes through the host, which is slower, because %s.", reason)
            return self._resources.enter_context(closing(Rollout(*given, ranks.rank)))
        # Acting waits for no other rank, so it can be a graph even where the update cannot.
        mode = config.compile if self._hardware.compile == "eager" else self._hardware.compile
        return self._resources.enter_context(closing(TensorRollout(*given, self._simulator, device, mode)))

    def _make_calls(self, calls: CallHistory) -> None:
        for call in calls.replay():
            self._rollout.call(call.method, call.args, call.kwargs)

    def _collect(self, is_last: bool) -> Fragment:
        rollout, seconds = self._rollout, self._stopwatch.seconds
        self._stopwatch.lap("wait")
        fragment = rollout.collect()
        for chunk in rollout.recorder.chunks() if rollout.recorder else ():
            assert self._episode_writer
            self._episode_writer.add(chunk)
        self.stats.note_delivery(Delivery(0, fragment, seconds, *rollout.drain_info()), 0.0)
        self._stopwatch.seconds = dict.fromkeys(seconds, 0.0)
        return fragment if is_last else _with_own_tensors(fragment)

    @contextmanager
    def _ending_the_run(self) -> Iterator[None]:
        """No other actor can take over, so an error ends the run, which is then saved."""
        try:
            yield
        except DistrlError as error:
            self.stats.note_failure("The actor", str(error))
            message = "The run has ended with its actor, and is saved."
            if self._hardware.ranks.size > 1:  # the other ranks get only the message
                message += f" {error}"
            lost = ActorsLost(message, self.stats.first_failure)
            lost.exit_status = error.exit_status
            raise lost from None


def _with_own_tensors(fragment: Fragment) -> Fragment:
    """The next fragment overwrites the rollout's tensors."""
    arrays: dict[str, Any] = fragment.arrays
    return replace(
        fragment, arrays={name: one.clone() if is_tensor(one) else one for name, one in arrays.items()}
    )
