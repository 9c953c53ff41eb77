"""Which actors a learner has: each gets a number, a seat and seeds, and is dropped once it is gone."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from distrl.config.schema import Config
from distrl.core.printing import printable
from distrl.core.spaces import Spaces
from distrl.learner.distributed.rank_info import RankInfo
from distrl.transport.messages import Hello, ModuleDigest, Welcome
from distrl.transport.server import Server
from distrl.transport.wire import encode

log = logging.getLogger(__name__)

_REMEMBERED_LEAVERS = 4096
_GOES_ON = " The run goes on without it."
_SEED_RANGE = 2**31 - 2**17  # an actor's last seed still fits the 32-bit integer that some simulators take


@dataclass
class ActorEntry:
    peer: bytes
    number: int
    name: str
    seat: int
    version: int = -1  # of the parameters last sent to it

    def __str__(self) -> str:
        return f"Actor {self.number} ({self.name})"


class ActorRegistry:
    """Numbers and seats are dealt among the ranks in turn. `on_leaving` is told a leaver's number."""

    def __init__(
        self,
        server: Server,
        config: Config,
        spaces: Spaces,
        starts: int,
        place: RankInfo,
        on_leaving: Callable[[int], None],
        code: Sequence[ModuleDigest],
    ) -> None:
        self.by_peer: dict[bytes, ActorEntry] = {}
        self.by_number: dict[int, ActorEntry] = {}
        self.leavers: deque[bytes] = deque(maxlen=_REMEMBERED_LEAVERS)
        self.joined = 0
        self._server, self._config, self._spaces = server, config, spaces
        self._place, self._on_leaving, self._code = place, on_leaving, code
        self._first_seed = int(np.random.default_rng([config.seed, starts]).integers(_SEED_RANGE))

    def admit(self, peer: bytes, hello: Hello) -> None:
        config, place = self._config, self._place
        seat = min(set(range(len(self.by_peer) + 1)) - {actor.seat for actor in self.by_peer.values()})
        number, shared_seat = (own * place.size + place.rank for own in (self.joined, seat))
        actor = ActorEntry(peer, number, printable(hello.name[:100]), seat)
        self.by_peer[peer] = self.by_number[number] = actor
        self.joined += 1
        log.info("%s joined.", actor)
        first_seed = (self._first_seed + number * config.envs_per_actor) % _SEED_RANGE
        welcome = Welcome(
            config.plain(), self._spaces.model_dump(), number, first_seed, shared_seat, self._code
        )
        self.send(actor, encode(welcome.to_message()))

    def send(self, actor: ActorEntry, frames: Sequence[object]) -> None:
        if actor.peer in self.by_peer and not self._server.send(actor.peer, frames):
            log.warning("%s is gone.%s", actor, "" if self._config.deterministic else _GOES_ON)
            self.remove(actor)

    def send_to_all(self, frames: Sequence[object]) -> None:
        for actor in list(self.by_peer.values()):
            self.send(actor, frames)

    def remove(self, actor: ActorEntry) -> None:
        del self.by_peer[actor.peer], self.by_number[actor.number]
        self.leavers.append(actor.peer)
        self._server.forget(actor.peer)
        self._on_leaving(actor.number)
