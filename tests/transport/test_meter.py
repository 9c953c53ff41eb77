"""How much a peer can make the other end keep."""

import contextlib
import os
import re
import resource
import socket
import struct
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from builders import resolve, rollout_of
from commands import PATIENCE, free_port, wait_until
from raw_peer import COMMAND, MORE, dial, flood, frame, frame_start, greeting, message, read_message, ready

from distrl.agent.layout import run_layout
from distrl.agent.spec import AgentSpec
from distrl.core.parameters import Parameters, Weights
from distrl.learner.server import actor_limits
from distrl.transport import meter
from distrl.transport.address import Address
from distrl.transport.client import Client, LearnerLost
from distrl.transport.credit import max_credits
from distrl.transport.keys import ActorKeys, LearnerKeys, generate
from distrl.transport.listener import Limits
from distrl.transport.messages import Credit, Delivery, Hello, episodes_message, parameters_message
from distrl.transport.server import Server
from distrl.transport.sockets import PIECE_BYTES
from distrl.transport.wire import MAX_FRAMES, Message, encode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a connection's bytes")

MIB = 1 << 20
ANY_PORT = Address("127.0.0.1", 0)
HELLO = message(encode(Hello("test").to_message()))


@pytest.fixture
def held():
    generate("keys")
    with ExitStack() as stack:
        yield stack


def serving(held, keys=None, limits=(0, 0)):
    return held.enter_context(closing(Server(ANY_PORT, keys and LearnerKeys.read(keys), Limits(*limits))))


def joined(held, server):
    connection = held.enter_context(dial(server.address))
    connection.sendall(HELLO)
    wait_until(lambda: list(server.receive()))
    return connection


def is_hung_up(connection):
    """Waits for that. ZeroMQ's own 15 s are too long for the purpose, so tests also look for the cause."""
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def test_no_flood_makes_a_recording_learner_grow_by_much(commands, held):
    address = Address("127.0.0.1", free_port())
    learner = commands.start(
        "learner", "env=CartPole-v1", "run_dir=run", "compile=eager", "record=true", f"listen={address}"
    )
    wait_until(lambda: "Listening" in learner.err or learner.poll() is not None)

    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{learner.pid}/status").read_text())[1]) << 10

    def welcomed():
        connection = held.enter_context(dial(address))
        connection.sendall(HELLO)
        with connection.makefile("rb") as stream:
            assert read_message(stream)
        return connection

    welcomed()
    before, most = peak_bytes(), 700 * MIB
    in_handshake = held.enter_context(dial(address, greeting() + frame_start(most + MIB, COMMAND)))
    assert flood(in_handshake, bytes(MIB), most) < most
    assert flood(held.enter_context(dial(address)), frame(bytes(50_000), MORE), most) < most
    assert flood(welcomed(), frame(bytes(50_000), MORE), most) < most
    assert peak_bytes() - before < most / 2
    welcomed()


def test_with_keys_a_frame_in_the_handshake_is_one_piece_at_most(held):
    server = serving(held, "keys", (100 * MIB, 0))
    opening = greeting(b"CURVE") + frame_start(2 * PIECE_BYTES, COMMAND)
    connection = held.enter_context(dial(server.address, opening))
    connection.settimeout(10)  # before ZeroMQ would give up on the handshake
    assert is_hung_up(connection)


def test_a_peer_that_has_not_joined_may_send_a_handshakes_worth(held, caplog):
    server = serving(held, "keys", (100 * MIB, 0))
    opening = greeting(b"CURVE") + frame_start(PIECE_BYTES, COMMAND) + bytes(10_000)
    assert is_hung_up(held.enter_context(dial(server.address, opening)))
    assert "more than 4,096 bytes before it had joined" in caplog.text


@pytest.mark.parametrize("sent", [frame(b"", MORE), frame(b"x")], ids=["one message", "unread messages"])
def test_endless_frames_are_cut_off(held, caplog, sent):
    server = serving(held)
    connection = joined(held, server)
    flood(connection, sent * 1000, 300_000)
    assert is_hung_up(connection)
    assert "more than 262,144 bytes at once" in caplog.text
    assert server.refusals == (0, 1)


def test_a_whole_message_of_too_many_frames_is_dropped(held, caplog):
    server = serving(held)
    connection = joined(held, server)
    connection.sendall(message([b""] * MAX_FRAMES) + message([b""] * (MAX_FRAMES + 1)))
    received = []
    wait_until(lambda: received.extend(server.receive()) or server.refusals[1])
    assert [len(frames) for _, frames in received] == [MAX_FRAMES]
    assert "or 1,025 frames" in caplog.text and is_hung_up(connection)


def test_what_is_read_does_not_count_against_a_peer(held, monkeypatch):
    monkeypatch.setattr(meter, "_REVIEW_SECONDS", 0)
    server = serving(held)
    connection = joined(held, server)
    for _ in range(12):
        connection.sendall(message([bytes(100)] * 1000))
        wait_until(lambda: list(server.receive()))
    assert server.refusals == (0, 0)


def test_the_oldest_of_too_many_strangers_makes_way(held, caplog, monkeypatch):
    monkeypatch.setattr(meter, "MAX_PENDING", 3)
    server = serving(held)
    actor = joined(held, server)
    strangers = [held.enter_context(dial(server.address)) for _ in range(4)]
    assert is_hung_up(strangers[0]) and "newer ones are waiting" in caplog.text
    for connection in (actor, *strangers[1:]):
        connection.sendall(HELLO)
        wait_until(lambda: list(server.receive()))


def test_a_connection_that_cannot_be_metered_is_closed(held, caplog):
    server, connection = serving(held), held.enter_context(socket.socket())
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.close(lowest_free := os.dup(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 1, limits[1]))
    try:
        connection.connect(server.address)
        assert is_hung_up(connection)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "too many open files" in caplog.text


def test_a_peer_that_hangs_up_on_many_unread_messages_does_not_abort_the_learner(held):
    server = serving(held)
    connection = joined(held, server)
    connection.sendall(frame(b"") * 1500)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    time.sleep(0.2)  # for ZeroMQ to queue them
    connection.close()
    time.sleep(1.5)  # ZeroMQ's next heartbeat was what aborted
    joined(held, server)


@pytest.mark.parametrize("keys", [["ppo.max_lag=3"], ["record=true", "views.obs=-3:0"]])
def test_an_actor_that_spends_all_its_credits_at_once_is_within_the_limits(keys):
    keys = "env=CartPole-v1", "actors=1", "envs_per_actor=64", "ppo.rollout_length=256", *keys
    config, spaces = resolve(*keys)
    parts, rollout, sizes = AgentSpec(config, spaces), rollout_of(*keys), []
    for credit in range(max_credits(parts.algorithm.demand())):
        sent = [Delivery(credit, rollout.collect(), {}, {}, False).to_message()]
        sent += map(episodes_message, rollout.recorder.chunks() if rollout.recorder else ())
        sizes += [sum(map(len, encode(one))) for one in sent]
    limits = actor_limits(config, parts.spaces, run_layout(config, parts.spaces))
    assert max(sizes) <= limits.message
    assert limits.unread / 5 < sum(sizes) <= limits.unread


@pytest.mark.parametrize("size", [PIECE_BYTES - 4, PIECE_BYTES, PIECE_BYTES + 4, 3 * PIECE_BYTES])
def test_with_keys_arrays_larger_than_a_piece_arrive_whole_both_ways(held, size):
    server = serving(held, "keys", (2 * size, 0))
    client = held.enter_context(closing(Client(server.address, ActorKeys.read("keys"), "test")))
    ((peer, _),) = wait_until(lambda: list(server.receive()))
    values = np.random.default_rng(0).random(size // 4, np.float32)
    arrays = {"first": values, "small": values[:3], "last": values[::-1]}
    client.send(Message("test", {}, arrays))
    ((_, frames),) = wait_until(lambda: list(server.receive()))
    np.testing.assert_equal(server.decode(peer, frames, None, 3 * size).arrays, arrays)
    for one in (
        parameters_message(Parameters(1, Weights(values, {"w": [size // 4]}), {})),
        Credit(0).to_message(),
    ):
        server.send(peer, encode(one))
    client.next_task(newest=False)
    np.testing.assert_equal(client.parameters.weights.flat, values)


@pytest.mark.parametrize(
    ("keys", "opening", "data"),
    [
        (None, greeting() + frame_start(1 << 30, COMMAND), bytes(MIB)),
        (None, greeting() + ready(b"ROUTER"), frame(bytes(50_000), MORE)),
        ("keys", greeting(b"CURVE") + frame_start(1 << 30, COMMAND), bytes(MIB)),
    ],
    ids=["handshake", "frames", "keys"],
)
def test_an_actor_hangs_up_on_a_false_learner_that_floods_it(held, keys, opening, data):
    listener, sent, most = held.enter_context(socket.create_server(ANY_PORT)), [], 700 * MIB

    def answer():
        with listener, listener.accept()[0] as connection:
            connection.settimeout(PATIENCE)
            connection.sendall(opening)
            sent.append(flood(connection, data, most))

    (thread := threading.Thread(target=answer)).start()
    client = Client(Address(*listener.getsockname()), keys and ActorKeys.read(keys), "test")
    with closing(client), pytest.raises(LearnerLost):
        wait_until(client.welcome)
    thread.join()
    assert sent[0] < most / 2
