"""The actor's main loop: join a learner, then collect and send one fragment for each credit."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from distrl.actor.batches import Host, open_run_simulator
from distrl.actor.launcher import ActorOptions, Watchdog
from distrl.actor.multi_agent_rollout import open_rollout
from distrl.actor.rollout import BaseRollout
from distrl.agent.call_trust import require_trusted_calls
from distrl.agent.code_digest import require_same_code
from distrl.checkpoint.call_history import NO_CALLS, CallHistory
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.config.validation import validate
from distrl.core.consent import give_consent
from distrl.core.episode_stats import RecentEpisodes
from distrl.core.errors import DistrlError, RunError
from distrl.core.fragment import Fragment
from distrl.core.interrupts import SuspendDetector
from distrl.core.spaces import Spaces
from distrl.core.trust import UntrustedCode
from distrl.envs.observations import PrecisionLost
from distrl.envs.seeding import seeded
from distrl.envs.source import evaluation_index, preparing_envs
from distrl.evaluation.episodes import evaluate_in_training
from distrl.telemetry.catalog import ACTOR_METRICS, ACTOR_PHASES, labelled
from distrl.telemetry.prometheus import Exporter
from distrl.telemetry.stopwatch import Stopwatch
from distrl.transport.address import Address
from distrl.transport.client import Client, LearnerLost, RunOver
from distrl.transport.compression import find_codec
from distrl.transport.dialer import Dialer
from distrl.transport.keys import ActorKeys
from distrl.transport.messages import READY, Credit, Delivery, Failure, Welcome, episodes_message

log = logging.getLogger(__name__)

_REJOIN_SECONDS = 0.25
_WRONG_POLICY = "policy does not fit its config"


class ReportedFailure(DistrlError):
    """An actor's error that has already been sent to the learner."""


def run_actor(
    options: ActorOptions, on_delivery: Callable[[], None] = lambda: None, beside_learner: bool = False
) -> None:
    """Runs one actor until the run is over, and calls `on_delivery` after each fragment."""
    with closing(Exporter(ACTOR_METRICS, options.metrics_host, options.metrics_port)) as exporter:
        Actor(options, exporter, on_delivery, beside_learner).run()


class Actor:
    """Works for whichever learner answers at an address. It holds nothing that the run needs to keep."""

    def __init__(
        self, options: ActorOptions, exporter: Exporter, on_delivery: Callable[[], None], beside_learner: bool
    ) -> None:
        self._keys = ActorKeys.read(options.keys) if options.keys else None
        if exporter.url:
            log.info("Metrics at %s", exporter.url)
        self._address, self._patience = Address.parse(options.learner, may_be_local=True), options.patience
        self._trusts_learner = bool(self._keys or self._address.is_local)  # it is the user's own
        self._host = Host.shared(options.host_actors, beside_learner)
        self._exporter, self._on_delivery = exporter, on_delivery
        self._stopwatch = Stopwatch(*ACTOR_PHASES)
        self._stats = _ActorStats(exporter, self._stopwatch)
        self._simulator, self._simulator_keys = ExitStack(), dict[str, object]()

    def run(self) -> None:
        """Returns when the run is over. If the learner is lost, the actor waits for the next one."""
        log.info("Waiting for a learner at %s.", self._address)
        name = f"{socket.gethostname()}, pid {os.getpid()}"
        try:
            while True:
                self._stats.export(None)
                client, welcome = Dialer(self._address, self._keys, self._patience).join(name)
                with closing(client), self._handling_errors(client, welcome):
                    self._act_for(client, welcome)
                log.info("Lost the learner at %s. Waiting for it to return.", self._address)
                time.sleep(_REJOIN_SECONDS)
        except RunOver:
            log.info("The run is over.")
        finally:
            self._simulator.close()

    def _act_for(self, client: Client, welcome: Welcome) -> None:
        """The main loop. The environments, parameters and credits last as long as the connection."""
        config, spaces = self._read_welcome(client, welcome)
        with self._open_rollout(config, spaces, welcome) as rollout:
            client.send(READY)
            log.info("Joined as actor %d, with %d of %s.", welcome.number, config.envs_per_actor, config.env)
            calls = NO_CALLS
            while True:
                self._stats.export(client)
                task = client.next_task(newest=not config.deterministic)
                while client.calls:
                    calls = self._make_calls(client.calls.popleft(), calls, config, rollout)
                self._stats.end_wait()
                if isinstance(task, Credit):  # the learner has room for one more fragment
                    assert client.parameters, "the learner sends parameters before the first credit"
                    with self._as_learner_error(_WRONG_POLICY):
                        rollout.load(client.parameters)
                    self._send_fragment(client, task, rollout.collect(client.empty), rollout)
                    self._stopwatch.lap("send")
                else:  # it asks for an evaluation
                    number, request = task
                    with self._as_learner_error(_WRONG_POLICY), preparing_envs(calls.apply):
                        client.send(evaluate_in_training(config, spaces, request).to_message(number))
                    self._stopwatch.lap("evaluate")

    def _make_calls(
        self, text: bytes, earlier: CallHistory, config: Config, rollout: BaseRollout
    ) -> CallHistory:
        """Returns all the calls that the environments have had."""
        with self._as_learner_error("calls are malformed"):
            more = CallHistory.model_validate_json(text)
        calls = earlier.plus(more.root)
        if not self._trusts_learner:
            require_trusted_calls(config, more.methods - earlier.methods)
        self._simulator_keys = {}  # the next learner may have other calls, so its simulator must be new
        for call in more.replay():
            rollout.call(call.method, call.args, call.kwargs)
        return calls

    def _read_welcome(self, client: Client, welcome: Welcome) -> tuple[Config, Spaces]:
        """Checks what the learner sent, and applies its settings to the connection and health check."""
        require_same_code(welcome.code)
        if self._trusts_learner:
            give_consent(welcome.config)
        config = validate(UserConfig(welcome.config, f"The config from {self._address}"))
        client.codec, self._exporter.stall_seconds = find_codec(config.compression), config.stall_seconds
        with self._as_learner_error("spaces are malformed"):
            return config, Spaces.model_validate(welcome.spaces)

    @contextmanager
    def _open_rollout(self, config: Config, spaces: Spaces, welcome: Welcome) -> Iterator[BaseRollout]:
        index, seed = welcome.seat, welcome.first_seed
        position = index % config.actors / max(config.actors - 1, 1)
        with (
            closing(Watchdog(config.stall_seconds)),
            # An `env_index` for this actor's evaluations; -1 is `distrl eval`'s.
            evaluation_index(-2 - index),
            seeded(seed),
        ):
            self._keep_simulator(config, spaces)
            rollout = open_rollout(config, spaces, seed, self._stopwatch, position, index, self._host)
            with closing(rollout):
                self._stopwatch.lap("wait")  # so that the setup does not count as time spent stepping
                self._stats.recent = RecentEpisodes()
                yield rollout

    def _keep_simulator(self, config: Config, spaces: Spaces) -> None:
        """A batched simulator outlasts the connection, since some cannot be built twice in one process."""
        names = {"env", "env_args", "wrappers", "envs_per_actor", "device"}
        keys = config.model_dump(mode="json", include=names)
        if keys != self._simulator_keys:
            self._simulator.close()
            open_run_simulator(config, spaces, self._simulator)
            self._simulator_keys = keys

    def _send_fragment(
        self, client: Client, credit: Credit, fragment: Fragment, rollout: BaseRollout
    ) -> None:
        seconds = self._stats.take_phase_seconds()
        for chunk in rollout.recorder.chunks() if rollout.recorder else ():
            client.send(episodes_message(chunk))
        self._stats.add_fragment(fragment)
        client.send(Delivery(credit.number, fragment, seconds, *rollout.drain_info()).to_message())
        self._on_delivery()

    @contextmanager
    def _handling_errors(self, client: Client, welcome: Welcome) -> Iterator[None]:
        """A lost connection only ends the block. An error of the actor is sent to the learner, and raised."""
        try:
            yield
        except LearnerLost:
            self._stats.add_closed_connection(client)
        except DistrlError as error:
            client.send_last(Failure(str(error)).to_message())
            failure = ReportedFailure(f"Actor {welcome.number}: {error}")
            if isinstance(error, PrecisionLost | UntrustedCode):  # a replacement would fail the same way
                failure.exit_status = error.exit_status
            raise failure from None

    @contextmanager
    def _as_learner_error(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(
                f"Cannot work with the learner at {self._address}: its {fault} ({repr(error)[:200]}). Check "
                "the address, and that both have the same version of distrl."
            ) from None


class _ActorStats:
    """Counts the actor's work, for its own `/metrics` and for the timings that go with each fragment."""

    def __init__(self, exporter: Exporter, stopwatch: Stopwatch) -> None:
        self._exporter, self._stopwatch, self._suspends = exporter, stopwatch, SuspendDetector()
        self._reported_seconds = dict(stopwatch.seconds)
        self._steps = self._episodes = self._bytes_sent = self._bytes_received = 0
        self.recent = RecentEpisodes()
        self._mean_return: float | None = None
        self._version: int | None = None

    def end_wait(self) -> None:
        self._stopwatch.lap("wait")
        self._suspends.take()  # a suspension (Ctrl-Z) during the wait has delayed no step

    def take_phase_seconds(self) -> dict[str, float]:
        """Returns the time spent in each phase since the last call."""
        before, self._reported_seconds = self._reported_seconds, dict(self._stopwatch.seconds)
        seconds = {phase: total - before[phase] for phase, total in self._reported_seconds.items()}
        if self._suspends.take():  # the learner would take a suspension for a slow step and waive `max_lag`
            seconds |= {"env": 0.0, "policy": seconds["policy"] + seconds["env"]}
        return seconds

    def add_fragment(self, fragment: Fragment) -> None:
        self._version = fragment.version
        self._steps += fragment.steps
        self._episodes += len(fragment["episode_return"])
        if self._exporter.url and (recent := self.recent.add(fragment, [0])):
            self._mean_return = recent.mean_return

    def add_closed_connection(self, client: Client) -> None:
        self._bytes_sent += client.bytes_sent
        self._bytes_received += client.bytes_received

    def export(self, client: Client | None) -> None:
        self._exporter.is_ready = client is not None
        self._exporter.metric_values = {
            "actor_env_steps": self._steps,
            "actor_episodes": self._episodes,
            "actor_mean_return": self._mean_return,
            "actor_policy_version": self._version,
            "actor_connected": int(client is not None),
            "actor_received_bytes": self._bytes_received + (client.bytes_received if client else 0),
            "actor_sent_bytes": self._bytes_sent + (client.bytes_sent if client else 0),
            **labelled("actor_phase_seconds", self._stopwatch.seconds),
        }
