"""Opens the learner's socket, sets its size limits, and answers actors once the run is over."""

import logging
import time
from collections.abc import Callable

from distrl.agent.recorder import chunk_spec, most_chunk_bytes
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core import heartbeat
from distrl.core.fragment import FragmentSpec
from distrl.core.spaces import Spaces
from distrl.datasets.chunks import PIECE_COLUMNS
from distrl.learner.distributed.rank_info import RankInfo
from distrl.transport.address import Address
from distrl.transport.credit import most_credits
from distrl.transport.keys import LearnerKeys
from distrl.transport.listener import Limits
from distrl.transport.messages import FINISH
from distrl.transport.server import Server
from distrl.transport.wire import MAX_ACTOR_HEADER_BYTES, encode

log = logging.getLogger(__name__)

_DEFAULT_PORT = 5555
_LINGER_SECONDS = 5.0  # a waiting actor tries to join at least every 2 s
_LINGER_TICK_SECONDS = 0.1


def open_server(config: Config, spaces: Spaces, local_actors: bool, rank_info: RankInfo) -> Server:
    keys = LearnerKeys.read(config.keys) if config.keys else None
    address = None if local_actors and not config.listen else _tcp_address(config, rank_info)
    server = Server(address, keys, actor_limits(config, AgentSpec(config, spaces)), local_actors)
    if server.address and not (keys or server.address.is_loopback):
        log.warning("Whoever can reach %s can join this run. Use a network you trust.", server.address)
    return server


def max_fragment_bytes(spec: FragmentSpec) -> int:
    """The size of the largest fragment, in which every step ends an episode."""
    return sum(array.nbytes for array in spec.arrays(spec.length * spec.envs).values())


def actor_limits(config: Config, parts: AgentSpec) -> Limits:
    """For each credit that it holds, an actor sends a fragment, and with `record` its steps in chunks."""
    spec = parts.fragment_spec
    arrays = max_fragment_bytes(spec)
    per_credit = arrays + MAX_ACTOR_HEADER_BYTES
    if config.record:
        chunks = chunk_spec(config, parts.spaces, parts)
        columns = (*chunks.columns.values(), *PIECE_COLUMNS.values(), *chunks.final_columns.values())
        steps = (spec.length + max(spec.ahead.values(), default=0)) * spec.envs
        per_credit += steps * sum(one.nbytes for one in columns)
        arrays = max(arrays, most_chunk_bytes(chunks))
    return Limits(arrays, most_credits(parts.algorithm.demand()) * per_credit)


def linger_seconds(config: Config, local_actors: bool) -> float:
    if config.linger_seconds is None:
        return 0.0 if local_actors else _LINGER_SECONDS
    return config.linger_seconds


def answer_late_actors(server: Server, seconds: float, must_stop: Callable[[], bool]) -> None:
    """Tells the actors that are waiting for a learner, or just starting, that the run is over."""
    deadline, finish = time.monotonic() + seconds, encode(FINISH)
    while time.monotonic() < deadline and not must_stop():
        heartbeat.beat()
        server.wait(_LINGER_TICK_SECONDS)
        for peer, _ in server.receive():
            server.send(peer, finish)


def _tcp_address(config: Config, rank_info: RankInfo) -> Address:
    host, port = Address.parse(config.listen) if config.listen else Address("127.0.0.1", _DEFAULT_PORT)
    return Address(host, rank_info.port(port, "listen"))
