"""Real sockets: who gets in, and what each side says of those who do not."""

import shutil
import socket
import struct
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from commands import PATIENCE, free_port, wait_until

from distrl.core.errors import InputError, RunError
from distrl.transport.address import Address
from distrl.transport.client import Client, LearnerLost, RunOver
from distrl.transport.dialer import Dialer
from distrl.transport.keys import ActorKeys, LearnerKeys, generate, generate_actor, key_line, public_key
from distrl.transport.messages import Welcome
from distrl.transport.server import Server
from distrl.transport.wire import MAX_HEADER_BYTES, Message, encode


@pytest.fixture
def held():
    generate("ours")
    generate("theirs")
    with ExitStack() as stack:
        yield stack


def welcoming(held, keys):
    server = held.enter_context(closing(Server(Address("127.0.0.1", 0), keys and LearnerKeys.read(keys))))
    closed = threading.Event()

    def serve():
        while not closed.is_set():
            server.wait(0.02)
            for peer, _ in server.receive():
                server.send(peer, encode(Welcome({"env": "in plain sight"}, {}, 7, 0, 0).to_message()))

    thread = threading.Thread(target=serve)
    thread.start()
    held.callback(lambda: closed.set() or thread.join())
    return server


def join(held, address, keys, patience=PATIENCE):
    client, welcome = Dialer(address, keys and ActorKeys.read(keys), patience).join("test")
    assert welcome.number == 7
    return held.enter_context(closing(client))


@pytest.mark.parametrize(
    ("learners", "replaced", "actors", "told", "logged"),
    [
        ("ours", None, None, "asks for keys. Give --keys", "has no keys"),
        (None, None, "ours", "has no keys. Start it with keys=DIR", "this learner none"),
        ("ours", "actor.secret", "ours", "does not admit the key", "does not list its key"),
        (
            "ours",
            "learner.public",
            "ours",
            "does not have the key that .*learner.public",
            "another learner's",
        ),
    ],
)
def test_keys_that_do_not_fit_are_explained(held, caplog, learners, replaced, actors, told, logged):
    server = welcoming(held, learners)
    if replaced:
        shutil.copy(f"theirs/{replaced}", "ours")
    with pytest.raises(InputError, match=told):
        join(held, server.address, actors)
    wait_until(lambda: logged in caplog.text)
    assert server.refusals[0] > 0
    assert (len(caplog.records), server.bytes_received) == (1, 0)


def test_the_list_of_keys_can_change_while_the_learner_runs(held, caplog):
    server = welcoming(held, "ours")
    generate_actor("lab", "ours")
    join(held, server.address, "lab")
    Path("ours/actors.public").write_text("half a li")
    wait_until(lambda: join(held, server.address, "lab") and "stays in use" in caplog.text)
    Path("ours/actors.public").write_text(key_line("public", public_key(ActorKeys.read("ours").secret)))

    def is_refused():
        try:
            join(held, server.address, "lab")
        except InputError:
            return True

    wait_until(is_refused)
    join(held, server.address, "ours")


@pytest.mark.parametrize("keys", [None, "ours"])
def test_only_with_keys_is_the_traffic_unreadable(held, keys):
    server, seen = welcoming(held, keys), bytearray()
    relay = held.enter_context(socket.create_server(("127.0.0.1", 0)))

    def copy(source, target):
        with source:
            while data := source.recv(1 << 16):
                seen.extend(data)
                target.sendall(data)

    def forward():
        ends = relay.accept()[0], socket.create_connection(server.address)
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair, daemon=True).start()

    threading.Thread(target=forward, daemon=True).start()
    join(held, Address(*relay.getsockname()), keys)
    assert (b"in plain sight" in seen) == (keys is None)


@pytest.mark.parametrize("keys", [None, "ours"])
def test_an_oversized_frame_ends_its_connection_and_is_counted_but_a_goodbye_is_not(held, caplog, keys):
    server = welcoming(held, keys)
    with ExitStack() as briefly:
        join(briefly, server.address, keys)
    client, before = join(held, server.address, keys), server.bytes_received
    client.send(Message("fragment", {}, {"obs": np.zeros(2 * MAX_HEADER_BYTES, np.uint8)}))
    with pytest.raises(LearnerLost):
        client.next_task(newest=True)
    wait_until(lambda: "was cut off" in caplog.text)
    assert server.bytes_received == before
    join(held, server.address, keys)
    assert server.refusals[1] == 1


def test_a_frame_is_refused_on_its_claimed_length(held):
    server = welcoming(held, None)
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
    with socket.create_connection(server.address, PATIENCE) as raw, raw.makefile("rb") as answers:
        raw.sendall(greeting + bytes([4, len(ready)]) + ready)
        assert b"READY" in answers.read(72)
        raw.sendall(b"\x02" + struct.pack(">Q", 1 << 40) + bytes(20_000))
        wait_until(lambda: server.refusals[1])
    join(held, server.address, None)


def test_the_last_word_of_a_learner_that_has_gone_is_still_heard():
    with closing(Server(Address("127.0.0.1", 0))) as server:
        client = Client(server.address, None, "test")
        ((peer, _),) = wait_until(lambda: list(server.receive()))
        server.send(peer, encode(Message("finish")))
    with closing(client), pytest.raises(RunOver):
        for _ in range(20):
            client.send(Message("ready"))
        client.next_task(newest=True)


def test_a_wait_with_an_end_says_what_it_found(held):
    with pytest.raises(RunError, match=r"for 0\.2 s: nothing answers there"):
        join(held, Address("127.0.0.1", free_port()), None, patience=0.2)
