"""The actor: makes one fragment for each credit, for whichever learner answers at an address."""

import logging
import os
import random
import socket
import time
from collections import deque
from contextlib import closing
from statistics import fmean

import numpy as np

from distrl.core.errors import DistrlError
from distrl.core.fragment import Fragment
from distrl.core.spaces import Spaces
from distrl.runtime.collector import Collector
from distrl.runtime.config.sources import Given
from distrl.runtime.config.validation import validate
from distrl.runtime.evaluation import evaluate_in_training
from distrl.runtime.progress import RECENT_EPISODES
from distrl.telemetry.catalog import ACTOR_METRICS, ACTOR_PHASES, labelled
from distrl.telemetry.prometheus import Exporter
from distrl.telemetry.stopwatch import Stopwatch
from distrl.transport.address import Address
from distrl.transport.link import LearnerLost, Link, RunOver
from distrl.transport.messages import Delivery, Verdict, Welcome
from distrl.transport.wire import Message

log = logging.getLogger(__name__)


_REJOIN_SECONDS = 0.25


class ReportedFailure(DistrlError):
    """A failure that the learner has been told of."""


def run_actor(address: Address, metrics_host: str, metrics_port: int | None) -> None:
    with closing(Exporter(ACTOR_METRICS, metrics_host, metrics_port)) as exporter:
        if exporter.url:
            log.info("Metrics at %s", exporter.url)
        Actor(address, exporter).run()


class Actor:
    def __init__(self, address: Address, exporter: Exporter) -> None:
        self._address = address
        self._exporter = exporter
        self._stopwatch = Stopwatch(*ACTOR_PHASES)
        self._reported_seconds = dict(self._stopwatch.seconds)
        self._steps = self._episodes = self._bytes_sent = self._bytes_received = 0
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._version: int | None = None

    def run(self) -> None:
        """Returns when the run is over. Outlasts a learner that dies, and joins the next."""
        log.info("Waiting for a learner at %s.", self._address)
        while True:
            with closing(Link(self._address)) as link:
                self._export(link, connected=False)
                welcome = None
                try:
                    welcome = link.join(f"{socket.gethostname()}, pid {os.getpid()}")
                    self._serve(link, welcome)
                except RunOver:
                    log.info("The run is over.")
                    return
                except LearnerLost:
                    if welcome:
                        log.info("Lost the learner at %s. Waiting for it to return.", self._address)
                    self._bytes_sent += link.bytes_sent
                    self._bytes_received += link.bytes_received
                except DistrlError as error:
                    if not welcome:
                        raise
                    link.send_last(
                        Message("failure", {"text": str(error)[-20_000:].encode(errors="replace")})
                    )
                    raise ReportedFailure(f"Actor {welcome.number}: {error}") from None
            time.sleep(_REJOIN_SECONDS)

    def _serve(self, link: Link, welcome: Welcome) -> None:
        config = validate(Given(welcome.config, f"The config from {self._address}"))
        # Environments that draw from the global generators get a seed of their own too.
        random.seed(welcome.first_seed)
        np.random.seed(welcome.first_seed)
        spaces = Spaces.model_validate(welcome.spaces)
        place = welcome.seat % config.actors / max(config.actors - 1, 1)
        with closing(Collector(config, spaces, welcome.first_seed, self._stopwatch, place)) as collector:
            link.send(Message("ready"))
            log.info("Joined as actor %d, with %d of %s.", welcome.number, config.envs_per_actor, config.env)
            while True:
                self._export(link, connected=True)
                credit = link.next_credit(newest=not config.deterministic)
                self._stopwatch.lap("wait")
                assert link.parameters, "the learner sends parameters before the first credit"
                collector.load(link.parameters)
                fragment = collector.collect()
                self._deliver(link, credit.number, fragment, collector)
                self._stopwatch.lap("send")
                if credit.wants_evaluation:
                    played = evaluate_in_training(config, spaces, link.parameters)
                    cut_at = played.max_steps if played.capped_episodes else 0
                    tally = played.match.tally() if played.match else None
                    link.send(Verdict(fragment.version, played.mean_return, cut_at, tally).to_message())
                    self._stopwatch.lap("evaluate")

    def _deliver(self, link: Link, credit: int, fragment: Fragment, collector: Collector) -> None:
        before, self._reported_seconds = self._reported_seconds, dict(self._stopwatch.seconds)
        seconds = {phase: total - before[phase] for phase, total in self._reported_seconds.items()}
        info = collector.envs.info
        for chunk in collector.recorder.chunks() if collector.recorder else ():
            link.send(Message("episodes", {}, chunk))
        link.send(Delivery(credit, fragment, seconds, info.drain(), info.overflowed).to_message())
        self._version = fragment.version
        self._steps += fragment.steps
        self._episodes += len(fragment["episode_return"])
        self._returns.extend(fragment["episode_return"].tolist())

    def _export(self, link: Link, connected: bool) -> None:
        self._exporter.figures = {
            "actor_env_steps": self._steps,
            "actor_episodes": self._episodes,
            "actor_mean_return": fmean(self._returns) if self._returns else None,
            "actor_policy_version": self._version,
            "actor_connected": int(connected),
            "actor_received_bytes": self._bytes_received + link.bytes_received,
            "actor_sent_bytes": self._bytes_sent + link.bytes_sent,
            **labelled("actor_phase_seconds", self._stopwatch.seconds),
        }
