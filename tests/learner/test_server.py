from contextlib import closing

import msgpack
import numpy as np
import pytest
import zmq
from builders import random_fragment, resolve
from commands import wait_until

from distrl.core.parameters import Parameters, Weights
from distrl.learner.server import ActorServer
from distrl.transport.address import Address
from distrl.transport.messages import Delivery
from distrl.transport.server import Server
from distrl.transport.wire import Message, decode, encode


@pytest.fixture
def sides():
    """A real fleet at version 5, and a bare socket that plays its actor."""
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=2", "ppo.rollout_length=8")
    with (
        closing(Server(Address("127.0.0.1", 0))) as hub,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as peer,
    ):
        fleet = ActorServer(hub, config, spaces, 1)
        fleet.publish(parameters(5))
        peer.linger = 0
        peer.connect(str(hub.address))
        yield fleet, peer


def parameters(version):
    return Parameters(version, Weights(np.zeros(3, np.float32), {"w": (3,)}), {})


def hear(fleet, peer):
    while True:
        wait_until(lambda: fleet.serve(0.01) or peer.poll(10))
        if (message := decode(peer.recv_multipart())).kind != "heartbeat":
            return message


def join(fleet, peer):
    peer.send_multipart(encode(Message("hello", {"name": "test"})))
    assert hear(fleet, peer).kind == "welcome"
    peer.send_multipart(encode(Message("ready")))
    return [hear(fleet, peer) for _ in range(3)]


def deliver(peer, credit, version, length=8):
    fragment = random_fragment(np.random.default_rng(0), length, 2, version)
    peer.send_multipart(encode(Delivery(credit, fragment, {}, {}, False).to_message()))


def test_a_late_joiner_gets_the_current_version_and_then_its_credits(sides):
    first, *credits = join(*sides)
    assert (first.kind, first.fields["version"]) == ("parameters", 5)
    assert [message.kind for message in credits] == ["credit", "credit"]


def test_a_stale_fragment_is_counted_and_not_trained_on(sides):
    fleet, peer = sides
    join(fleet, peer)
    deliver(peer, 0, version=3)
    deliver(peer, 1, version=4)
    assert [fragment.version for fragment in wait_until(lambda: fleet.next_batch(0.1))] == [4]
    assert (fleet.figures()["received_steps"], fleet.figures()["discarded_steps/stale"]) == (32, 16)


@pytest.mark.parametrize(
    ("credit", "version", "length", "reason"),
    [(9, 5, 8, "without a credit"), (0, 6, 8, "never sent"), (0, 5, 7, "'obs' is float32[8, 2, 4]")],
)
def test_a_wrong_fragment_gets_its_actor_refused(sides, credit, version, length, reason):
    fleet, peer = sides
    join(fleet, peer)
    deliver(peer, credit, version, length)
    assert reason in hear(fleet, peer).fields["reason"]
    assert (fleet.size, fleet.figures()["received_steps"]) == (0, 0)


def test_garbage_is_counted_and_logged_once_and_another_protocol_is_told_so(sides, caplog):
    fleet, peer = sides
    for _ in range(20):
        peer.send(b"garbage")
    peer.send(msgpack.packb({"protocol": 99}))
    assert "protocol 99" in hear(fleet, peer).fields["reason"]
    assert (fleet.figures()["refused_messages"], caplog.text.count("was refused")) == (21, 1)
    assert join(fleet, peer)[0].kind == "parameters"


def test_every_step_received_is_queued_trained_on_or_discarded(sides):
    fleet, peer = sides
    join(fleet, peer)
    deliver(peer, 0, version=5)
    deliver(peer, 1, version=5)
    wait_until(lambda: fleet.serve(0.1) or fleet.figures()["queue_depth"] == 2)

    def books():
        names = "received_steps", "queued_steps", "trained_steps", "discarded_steps/run_ended"
        return [fleet.figures()[name] for name in names]

    assert fleet.next_batch(0) and books() == [32, 32, 0, 0]
    fleet.note_trained()
    assert fleet.next_batch(0) and books() == [32, 16, 16, 0]
    fleet.close_books()
    assert books() == [32, 0, 16, 16]


def test_a_fragment_from_a_stranger_is_counted(sides):
    fleet, peer = sides
    deliver(peer, 0, version=5)
    wait_until(lambda: fleet.serve(0.1) or fleet.figures()["refused_messages"])
    assert fleet.figures()["received_steps"] == 0
