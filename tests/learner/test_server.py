from contextlib import closing
from dataclasses import replace

import msgpack
import numpy as np
import pytest
import zmq
from builders import random_fragment, resolve
from commands import wait_until

from distrl.core.parameters import Parameters, PastVersion, Weights
from distrl.learner.server import ActorServer
from distrl.transport.address import Address
from distrl.transport.messages import Delivery, Failure
from distrl.transport.server import Server
from distrl.transport.wire import Message, decode, encode


@pytest.fixture
def sides():
    """A real server at version 5, and a bare socket that plays its actor."""
    config, spaces = resolve("env=CartPole-v1", "envs_per_actor=2", "ppo.rollout_length=8")
    with (
        closing(Server(Address("127.0.0.1", 0))) as server,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as peer,
    ):
        actors = ActorServer(server, config, spaces, 1)
        actors.publish(parameters(5))
        peer.linger = 0
        peer.connect(str(server.address))
        yield actors, peer


def parameters(version):
    return Parameters(version, Weights(np.zeros(3, np.float32), {"w": (3,)}), {})


def receive(actors, peer):
    while True:
        wait_until(lambda: actors.serve() or peer.poll(10))
        if (message := decode(peer.recv_multipart())).kind != "heartbeat":
            return message


def join(actors, peer):
    peer.send_multipart(encode(Message("hello", {"name": "test"})))
    assert receive(actors, peer).kind == "welcome"
    peer.send_multipart(encode(Message("ready")))
    return [receive(actors, peer) for _ in range(3)]


def deliver(peer, credit, version, length=8):
    fragment = random_fragment(np.random.default_rng(0), length, 2, version)
    peer.send_multipart(encode(Delivery(credit, fragment, {}, {}, False).to_message()))


def test_a_late_joiner_gets_the_current_version_and_then_its_credits(sides):
    first, *credits = join(*sides)
    assert (first.kind, first.fields["version"]) == ("parameters", 5)
    assert [message.kind for message in credits] == ["credit", "credit"]


def test_a_stale_fragment_is_counted_and_not_trained_on(sides):
    actors, peer = sides
    join(actors, peer)
    deliver(peer, 0, version=3)
    deliver(peer, 1, version=4)
    wait_until(lambda: actors.serve() or actors.has_batch())
    assert [fragment.version for fragment in actors.take()] == [4]
    assert (actors.metric_values()["received_steps"], actors.metric_values()["discarded_steps/stale"]) == (
        32,
        16,
    )


@pytest.mark.parametrize(
    ("credit", "version", "length", "reason"),
    [(9, 5, 8, "without a credit"), (0, 6, 8, "never sent"), (0, 5, 7, "'obs' is float32[8, 2, 4]")],
)
def test_a_wrong_fragment_gets_its_actor_refused(sides, credit, version, length, reason):
    actors, peer = sides
    join(actors, peer)
    deliver(peer, credit, version, length)
    assert reason in receive(actors, peer).fields["reason"]
    assert (actors.size, actors.metric_values()["received_steps"]) == (0, 0)


def test_observations_from_a_socket_are_scanned_for_nan(sides):
    actors, peer = sides
    join(actors, peer)
    fragment = random_fragment(np.random.default_rng(0), 8, 2, 5)
    fragment["obs"][3, 1, 2] = np.nan
    peer.send_multipart(encode(Delivery(0, fragment, {}, {}, False).to_message()))
    assert "'obs' holds NaN" in receive(actors, peer).fields["reason"]


def test_garbage_is_counted_and_logged_once_and_another_protocol_is_told_so(sides, caplog):
    actors, peer = sides
    for _ in range(20):
        peer.send(b"garbage")
    peer.send(msgpack.packb({"protocol": 99}))
    assert "protocol 99" in receive(actors, peer).fields["reason"]
    assert (actors.metric_values()["refused_messages"], caplog.text.count("was refused")) == (21, 1)
    assert join(actors, peer)[0].kind == "parameters"


def test_every_step_received_is_queued_trained_on_or_discarded(sides):
    actors, peer = sides
    join(actors, peer)
    deliver(peer, 0, version=5)
    deliver(peer, 1, version=5)
    wait_until(lambda: actors.serve() or actors.metric_values()["queue_depth"] == 2)

    def counts():
        names = "received_steps", "queued_steps", "trained_steps", "discarded_steps/run_ended"
        return [actors.metric_values()[name] for name in names]

    assert actors.take() and counts() == [32, 32, 0, 0]
    actors.stats.note_trained(16)
    assert actors.take() and counts() == [32, 16, 16, 0]
    actors.discard_queued()
    assert counts() == [32, 0, 16, 16]


def test_a_fragment_from_a_peer_that_has_not_joined_is_counted(sides):
    actors, peer = sides
    deliver(peer, 0, version=5)
    wait_until(lambda: actors.serve() or actors.metric_values()["refused_messages"])
    assert actors.metric_values()["received_steps"] == 0


@pytest.mark.parametrize(
    ("info", "arrays", "reason"),
    [
        ({"x": (1e10, 5e-324)}, {}, "count below 1"),
        ({}, {"episode_length": 2**62}, "out of range"),
        ({}, {"episode_length": -1}, "out of range"),
        ({}, {"episode_return": 1e308}, "out of range"),
    ],
)
def test_figures_that_no_mean_can_be_taken_of_get_their_actor_refused(sides, info, arrays, reason):
    actors, peer = sides
    join(actors, peer)
    fragment = random_fragment(np.random.default_rng(0), 8, 2, 5)
    for name, value in arrays.items():
        fragment[name][0] = value
    peer.send_multipart(encode(Delivery(0, fragment, {}, info, False).to_message()))
    wait_until(lambda: actors.serve() or not actors.size or actors.metric_values()["received_steps"])
    assert actors.metric_values()["received_steps"] == 0
    assert reason in receive(actors, peer).fields["reason"]


def test_a_header_that_would_unpack_to_much_more_is_refused(sides, caplog):
    actors, peer = sides
    join(actors, peer)
    peer.send(msgpack.packb([{}] * (1 << 20)))
    wait_until(lambda: actors.serve() or actors.metric_values()["refused_messages"])
    assert "larger than 262,144 bytes" in caplog.text or "more than 262,144 bytes" in caplog.text


def test_an_actors_error_cannot_control_the_terminal(sides, caplog):
    actors, peer = sides
    join(actors, peer)
    peer.send_multipart(encode(Failure("first\n\x1b]0;second\x07").to_message()))
    wait_until(lambda: actors.serve() or not actors.size)
    assert caplog.messages[-1].endswith("stopped. first\n]0;second")


def test_an_actors_error_is_shown_even_if_it_is_found_gone_first(sides, caplog):
    actors, peer = sides
    join(actors, peer)
    peer.send_multipart(encode(Failure("the gearbox jammed").to_message()))
    peer.close(linger=2000)
    # Sending without receiving, as when the error arrives between the two halves of `serve`.
    entry = actors._by_number[0]
    wait_until(lambda: actors._send(entry, encode(Message("heartbeat"))) or not actors.size)
    wait_until(lambda: actors.serve() or actors.stats.first_failure)
    assert caplog.messages[-1].endswith("stopped. the gearbox jammed")


def test_an_opponent_reaches_an_actor_once_and_only_while_it_is_in_the_pool(sides):
    actors, peer = sides
    join(actors, peer)
    sent = []
    for credit, pool in enumerate([(0,), (0,), (0, 7), (0, 7), (7, 9), (7, 9)]):
        version = 6 + credit
        deliver(peer, credit, version - 1)
        wait_until(lambda: actors.serve() or actors.has_batch())
        actors.take()
        opponents = tuple(PastVersion(parameters(one), 1 / len(pool)) for one in pool)
        actors.publish(replace(parameters(version), opponents=opponents))
        while (message := receive(actors, peer)).kind != "credit":
            sent += [message.fields["version"]] * (message.kind == "opponent")
    assert sent == [0, 7, 9]
