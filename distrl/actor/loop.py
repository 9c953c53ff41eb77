"""The actor: makes one fragment for each credit, for whichever learner answers at an address."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from distrl.actor.batches import Host
from distrl.actor.launcher import ActorOptions
from distrl.actor.rollout import Rollout
from distrl.actor.watchdog import Watchdog
from distrl.agent.code_digest import require_same_code
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.config.validation import validate
from distrl.core.consent import give_consent
from distrl.core.errors import DistrlError, RunError
from distrl.core.fragment import Fragment
from distrl.core.returns import RecentEpisodes
from distrl.core.signals import Freezes
from distrl.core.spaces import Spaces
from distrl.core.trust import UntrustedCode
from distrl.envs.draws import seeded
from distrl.envs.rounding import LostDigits
from distrl.envs.source import spare_index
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
_MISFIT = "policy does not fit its config"


class ReportedFailure(DistrlError):
    """A failure that the learner has been told of."""


def run_actor(
    options: ActorOptions, on_delivery: Callable[[], None] = lambda: None, beside_learner: bool = False
) -> None:
    keys = ActorKeys.read(options.keys) if options.keys else None
    with closing(Exporter(ACTOR_METRICS, options.metrics_host, options.metrics_port)) as exporter:
        if exporter.url:
            log.info("Metrics at %s", exporter.url)
        host = Host.shared(options.host_actors, beside_learner)
        address = Address.parse(options.learner, may_be_local=True)
        Actor(address, keys, options.patience, host, exporter, on_delivery).run()


class Actor:
    def __init__(
        self,
        address: Address,
        keys: ActorKeys | None,
        patience: float | None,
        host: Host,
        exporter: Exporter,
        on_delivery: Callable[[], None],
    ) -> None:
        self._address, self._keys, self._patience, self._host = address, keys, patience, host
        self._exporter, self._on_delivery = exporter, on_delivery
        self._stopwatch, self._freezes = Stopwatch(*ACTOR_PHASES), Freezes()
        self._reported_seconds = dict(self._stopwatch.seconds)
        self._steps = self._episodes = self._bytes_sent = self._bytes_received = 0
        self._recent = RecentEpisodes()
        self._mean_return: float | None = None
        self._version: int | None = None

    def run(self) -> None:
        """Returns when the run is over. Outlasts a learner that dies, and joins the next."""
        log.info("Waiting for a learner at %s.", self._address)
        name = f"{socket.gethostname()}, pid {os.getpid()}"
        try:
            while True:
                self._export(None)
                client, welcome = Dialer(self._address, self._keys, self._patience).join(name)
                with closing(client):
                    self._work_for(client, welcome)
                log.info("Lost the learner at %s. Waiting for it to return.", self._address)
                time.sleep(_REJOIN_SECONDS)
        except RunOver:
            log.info("The run is over.")

    def _work_for(self, client: Client, welcome: Welcome) -> None:
        """Returns when the connection breaks. Environments, parameters and credits all go with it."""
        try:
            require_same_code(welcome.code)
            if self._keys or self._address.is_local:  # so it is the user's own learner
                give_consent(welcome.config)
            config = validate(UserConfig(welcome.config, f"The config from {self._address}"))
            client.codec, self._exporter.stall_seconds = find_codec(config.compression), config.stall_seconds
            with (
                closing(Watchdog(config.stall_seconds)),
                spare_index(-2 - welcome.seat),
                seeded(welcome.first_seed),
            ):
                self._serve(client, welcome, config)
        except LearnerLost:
            self._bytes_sent += client.bytes_sent
            self._bytes_received += client.bytes_received
        except DistrlError as error:
            client.send_last(Failure(str(error)).to_message())
            failure = ReportedFailure(f"Actor {welcome.number}: {error}")
            if isinstance(error, LostDigits | UntrustedCode):  # no replacement should take its place
                failure.exit_status = error.exit_status
            raise failure from None

    def _serve(self, client: Client, welcome: Welcome, config: Config) -> None:
        with self._blaming_learner("spaces are malformed"):
            spaces = Spaces.model_validate(welcome.spaces)
        place = welcome.seat % config.actors / max(config.actors - 1, 1)
        rollout = Rollout(
            config, spaces, welcome.first_seed, self._stopwatch, place, welcome.seat, self._host
        )
        with closing(rollout):
            self._stopwatch.lap("wait")  # setting up is no part of the first fragment's pace
            self._recent = RecentEpisodes()
            client.send(READY)
            log.info("Joined as actor %d, with %d of %s.", welcome.number, config.envs_per_actor, config.env)
            while True:
                self._export(client)
                task = client.next_task(newest=not config.deterministic)
                self._stopwatch.lap("wait")
                self._freezes.take()  # one that has ended by now delayed no step
                if not isinstance(task, Credit):
                    number, request = task
                    with self._blaming_learner(_MISFIT):
                        client.send(evaluate_in_training(config, spaces, request).to_message(number))
                    self._stopwatch.lap("evaluate")
                    continue
                assert client.parameters, "the learner sends parameters before the first credit"
                with self._blaming_learner(_MISFIT):
                    rollout.load(client.parameters)
                self._deliver(client, task.number, rollout.collect(client.empty), rollout)
                self._stopwatch.lap("send")

    @contextmanager
    def _blaming_learner(self, fault: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(
                f"Cannot work with the learner at {self._address}: its {fault} ({repr(error)[:200]}). Check "
                "the address, and that both have the same version of distrl."
            ) from None

    def _deliver(self, client: Client, credit: int, fragment: Fragment, rollout: Rollout) -> None:
        before, self._reported_seconds = self._reported_seconds, dict(self._stopwatch.seconds)
        seconds = {phase: total - before[phase] for phase, total in self._reported_seconds.items()}
        if self._freezes.take():  # or the learner would take it for a slow step, and waive `max_lag`
            seconds |= {"env": 0.0, "policy": seconds["policy"] + seconds["env"]}
        info = rollout.info
        for chunk in rollout.recorder.chunks() if rollout.recorder else ():
            client.send(episodes_message(chunk))
        self._version = fragment.version
        self._steps += fragment.steps
        self._episodes += len(fragment["episode_return"])
        if self._exporter.url and (recent := self._recent.add(fragment, [0])):
            self._mean_return = recent.mean_return
        client.send(Delivery(credit, fragment, seconds, info.drain(), info.overflowed).to_message())
        self._on_delivery()

    def _export(self, client: Client | None) -> None:
        self._exporter.is_ready = client is not None
        self._exporter.figures = {
            "actor_env_steps": self._steps,
            "actor_episodes": self._episodes,
            "actor_mean_return": self._mean_return,
            "actor_policy_version": self._version,
            "actor_connected": int(client is not None),
            "actor_received_bytes": self._bytes_received + (client.bytes_received if client else 0),
            "actor_sent_bytes": self._bytes_sent + (client.bytes_sent if client else 0),
            **labelled("actor_phase_seconds", self._stopwatch.seconds),
        }
