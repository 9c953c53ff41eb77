"""A learner that makes no update. Each side yields the number of fragments in each batch that it gets."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import zmq

from benchmarks.fleet.works import Work
from distrl.core.parameters import Parameters, Weights
from distrl.core.processes import allow_open_files
from distrl.learner.distributed.rank_info import SINGLE_RANK
from distrl.learner.receiver import Receiver
from distrl.learner.server import ActorServer, open_server
from distrl.transport.keys import LearnerKeys


def distrl_learner(work: Work, keys: str, announce: Callable[[str], None]) -> Iterator[int]:
    config, spaces = work.resolve()
    config = config.model_copy(update={"keys": keys if work.has_keys else None})
    if not work.is_local:
        config = config.model_copy(update={"listen": "tcp://127.0.0.1:0"})
    server = open_server(config, spaces, work.is_local, SINGLE_RANK)
    actors, flat = ActorServer(server, config, spaces, 1), np.ones(work.parameter_bytes // 4, np.float32)
    announce(str(server.private_address or server.address))
    next_batch, is_whole = _merging(actors) if work.is_merged else _queueing(actors), False
    for version in itertools.count():
        next_batch(Parameters(version, Weights(flat, {"all": flat.shape}), {}))
        assert not (actors.stats.refusals.count or (is_whole and actors.size < work.connections))
        if is_whole := actors.size == work.connections:
            yield work.batch


def _queueing(actors: ActorServer) -> Callable[[Parameters], None]:
    def next_batch(parameters: Parameters) -> None:
        actors.publish(parameters)
        while not actors.has_batch():
            actors.wait(0.1)
            actors.serve()
        actors.stats.note_trained(sum(fragment.steps for fragment in actors.take()))

    return next_batch


def _merging(actors: ActorServer) -> Callable[[Parameters], None]:
    receiver = Receiver(actors, lambda batch: batch)

    def next_batch(parameters: Parameters) -> None:
        receiver.publish(parameters)
        while not (batch := receiver.next_batch(0.1)):
            pass
        receiver.note_trained(batch)

    return next_batch


def bare_learner(work: Work, keys: str, announce: Callable[[str], None]) -> Iterator[int]:
    """One frame each way, as many requests in flight as distrl has credits, and nothing read or kept."""
    allow_open_files()
    socket = zmq.Context.instance().socket(zmq.ROUTER)
    socket.backlog = work.connections
    if work.has_keys:
        socket.curve_secretkey, socket.curve_server = LearnerKeys.read(keys).secret, True
    announce(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
    peers = itertools.cycle([socket.recv_multipart()[0] for _ in range(work.connections)])
    request = zmq.Frame(b"1" * work.parameter_bytes)
    for _ in range(min(work.batch * (work.max_lag + 1), 2 * work.connections)):
        socket.send_multipart([next(peers), request], copy=False)
    while True:
        socket.recv_multipart(copy=False)
        socket.send_multipart([next(peers), request], copy=False)
        yield 1
