"""Light actors: one process, a connection each, and a ready-made fragment in place of an environment."""

import selectors
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import zmq

from benchmarks.fleet.works import Work
from distrl.agent.spec import AgentSpec
from distrl.core.fragment import Fragment
from distrl.core.processes import allow_open_files
from distrl.transport.keys import ActorKeys, public_key
from distrl.transport.messages import Delivery
from distrl.transport.shared_memory import ActorMemory, open_memory
from distrl.transport.sockets import (
    Socket,
    join_pieces,
    open_socket,
    receive_frames,
    send_frames,
    split_frames,
)
from distrl.transport.wire import MAX_ARRAY_BYTES, MAX_FRAMES, Message, encode, encode_shared


def distrl_actors(work: Work, address: str, keys: str) -> None:
    spec, rng = AgentSpec(*work.resolve()).fragment_spec, np.random.default_rng(0)
    arrays = {name: np.zeros(*one) for name, one in spec.arrays(0).items()}
    assert arrays["obs"].nbytes == work.fragment_bytes
    arrays["obs"][:], arrays["valid"][:] = rng.integers(1, 256, size=arrays["obs"].shape), True
    sample = Delivery(0, Fragment(0, arrays), {"env": 1.0}, {}, False).to_message()
    packed, *payload = encode(sample)
    header, payload = (
        msgpack.unpackb(packed),
        list(map(zmq.Frame, split_frames(payload) if work.has_keys else payload)),
    )
    versions, memories = {}, {}

    def in_shared_memory(memory: ActorMemory) -> tuple[list[Any], int] | None:
        obs = memory.empty(arrays["obs"].shape, arrays["obs"].dtype)
        if not obs.item(0):  # the slot is new
            obs[...] = arrays["obs"]
        return encode_shared(Message(sample.kind, sample.fields, arrays | {"obs": obs}), memory)

    def answer(socket: Socket, frames: list[Any]) -> None:
        """Observations are written once. TCP then moves them each time, and shared memory never."""
        message = msgpack.unpackb((join_pieces(frames) if work.has_keys else frames)[0])
        if message["kind"] == "credit":
            sample.fields |= {"credit": message["fields"]["number"], "version": versions[socket]}
            shared = socket in memories and in_shared_memory(memories[socket])
            send_frames(
                socket, shared[0] if shared else [msgpack.packb(header | {"fields": sample.fields}), *payload]
            )
        elif message["kind"] == "memory":
            memories[socket] = open_memory(message["fields"]["path"])
        elif message["kind"] == "parameters":
            versions[socket] = message["fields"]["version"]
        elif message["kind"] == "welcome":
            send_frames(socket, encode(Message("ready")))

    sockets = _connect(
        work, address, keys, lambda context: open_socket(context, zmq.DEALER, False, MAX_ARRAY_BYTES)
    )
    for socket in sockets:
        send_frames(socket, encode(Message("hello", {"name": "light"})))
    _answer_all(sockets, answer)


def bare_actors(work: Work, address: str, keys: str) -> None:
    payload = zmq.Frame(np.random.default_rng(0).bytes(work.fragment_bytes))
    sockets = _connect(work, address, keys, lambda context: context.socket(zmq.DEALER))
    for socket in sockets:
        socket.send(b"")
    _answer_all(sockets, lambda socket, _: socket.send(payload, copy=False))


def _connect(work: Work, address: str, directory: str, make: Callable[[Any], Socket]) -> list[Socket]:
    allow_open_files()
    context, keys = zmq.Context.instance(), ActorKeys.read(directory)
    context.max_sockets = 2 * work.connections
    sockets = [make(context) for _ in range(work.connections)]
    for socket in sockets:
        if work.has_keys:
            socket.curve_secretkey, socket.curve_publickey = keys.secret, public_key(keys.secret)
            socket.curve_serverkey = keys.learner
        socket.connect(address)
    return sockets


def _answer_all(sockets: list[Socket], answer: Callable[[Socket, list[Any]], object]) -> None:
    """ZeroMQ's own poller would look at every socket each time."""
    selector, stirred = selectors.DefaultSelector(), sockets
    for socket in sockets:
        selector.register(socket.FD, selectors.EVENT_READ, socket)
    while True:
        for socket in stirred:
            while (frames := receive_frames(socket, MAX_FRAMES)) is not None:
                answer(socket, [frame.buffer for frame in frames])
        stirred = [key.data for key, _ in selector.select()]
