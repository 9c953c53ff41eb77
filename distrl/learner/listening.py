"""A learner's sockets: where it listens, how much it lets in, and its answer once the run is over."""

import logging
import time
from collections.abc import Callable

from distrl.agent.recorder import MAX_EPISODE_BYTES
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core import pulse
from distrl.core.fragment import FragmentSpec
from distrl.core.spaces import Spaces
from distrl.learner.distributed.rank_info import RankInfo
from distrl.transport.address import HAS_LOCAL_SOCKETS, Address
from distrl.transport.keys import ActorKeys, LearnerKeys
from distrl.transport.messages import FINISH
from distrl.transport.server import Server
from distrl.transport.wire import encode

log = logging.getLogger(__name__)

_LEARNER_PORT = 5555
_LINGER_SECONDS = 5.0  # a waiting actor knocks at least every 2
_TICK_SECONDS = 0.1


def open_server(config: Config, spaces: Spaces, local_actors: bool, place: RankInfo) -> Server:
    keys = LearnerKeys.read(config.keys) if config.keys else None
    most_bytes = most_message_bytes(config, AgentSpec(config, spaces).fragment_spec)
    has_local_socket = local_actors and HAS_LOCAL_SOCKETS
    address = None if has_local_socket and not config.listen else _tcp_address(config, local_actors, place)
    server = Server(address, keys, most_bytes, has_local_socket)
    if server.address and not (keys or server.address.is_loopback):
        log.warning("Whoever can reach %s can join this run. Use a network you trust.", server.address)
    return server


def own_actors_access(server: Server, config: Config) -> tuple[str, str | None]:
    """The address and the keys for the learner's own actors."""
    if server.local_address:
        return str(server.local_address), None
    assert server.address, "a server has at least one socket"
    keys = str(ActorKeys.read(config.keys).directory) if config.keys else None
    return str(server.address.from_this_machine()), keys


def most_fragment_bytes(spec: FragmentSpec) -> int:
    """The arrays of one in which every step ends an episode."""
    return sum(array.nbytes for array in spec.arrays(spec.length * spec.envs).values())


def most_message_bytes(config: Config, spec: FragmentSpec) -> int:
    """The arrays of a fragment, or of recorded episodes that last one step."""
    return max(most_fragment_bytes(spec), 3 * MAX_EPISODE_BYTES if config.record else 0)


def linger_seconds(config: Config, local_actors: bool) -> float:
    if config.linger_seconds is None:
        return 0.0 if local_actors else _LINGER_SECONDS
    return config.linger_seconds


def turn_away(server: Server, seconds: float, must_stop: Callable[[], bool]) -> None:
    """Tell the actors that are waiting for a learner, or just starting, that the run is over."""
    deadline, finish = time.monotonic() + seconds, encode(FINISH)
    while time.monotonic() < deadline and not must_stop():
        pulse.beat()
        server.wait(_TICK_SECONDS)
        for peer, _ in server.receive():
            server.send(peer, finish)


def _tcp_address(config: Config, local_actors: bool, place: RankInfo) -> Address:
    default = Address("127.0.0.1", 0 if local_actors else _LEARNER_PORT)
    host, port = Address.parse(config.listen) if config.listen else default
    return Address(host, place.port(port, "listen"))
