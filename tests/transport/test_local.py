import os
import sys
from contextlib import ExitStack, closing

import msgpack
import numpy as np
import psutil
import pytest
import torch
from builders import rollout_of
from commands import rows, wait_until

from distrl.core.errors import ProtocolError, RunError
from distrl.transport.address import Address
from distrl.transport.client import Client
from distrl.transport.dialer import Dialer
from distrl.transport.listener import Limits
from distrl.transport.messages import Welcome
from distrl.transport.server import Server
from distrl.transport.shared_memory import SLOTS, LearnerMemory, open_memory
from distrl.transport.wire import Message, decode, encode, encode_shared

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use TCP")


@pytest.fixture
def memories():
    with closing(LearnerMemory(1 << 16)) as learners:
        yield learners, open_memory(learners.path)


def message(value, size=5000):
    arrays = {"flags": np.array([True, False, True]), "none": np.zeros((0, 3)), "one": np.array(2.5)}
    return Message("test", {}, arrays | {"strided": np.arange(size, dtype="f4").reshape(2, -1).T + value})


def test_arrays_stay_whole_for_as_long_as_either_side_holds_them(memories):
    learners, actors = memories
    rng, held, refusals = np.random.default_rng(0), [], 0
    for number in range(300):
        rows = actors.empty((4, int(rng.integers(1, 900))), np.dtype("f8"))
        rows[:] = number
        if rng.random() < 0.2:  # as recorded episodes go out ahead of their fragment
            held.append((rows[0], number))
            rows = rows.copy()
        sent = message(number)
        sent.arrays |= {"past": rows[:1], "rest": rows[1:], "column": rows[:, 0]}
        if shared := encode_shared(sent, actors):
            arrays = decode(shared[0], memory=learners).arrays
            np.testing.assert_equal(arrays, sent.arrays)
            assert all(array.flags.aligned and array.flags.writeable for array in arrays.values())
            held.append((torch.from_numpy(arrays["rest"]), number))
        refusals += not shared
        held = [one for one in held if rng.random() < 0.7]
        assert all((array == value).all() for array, value in held)
    assert 0 < refusals < 100


def test_the_learner_reads_observations_where_the_actor_wrote_them(memories):
    learners, actors = memories
    written = actors.empty((3, 5), np.dtype("f4"))
    received = decode(encode_shared(Message("test", {}, {"obs": written[1:]}), actors)[0], memory=learners)
    written[:] = 7
    assert (received.arrays["obs"] == 7).all()


def test_a_fork_that_drops_a_message_does_not_free_its_slot(memories):
    learners, actors = memories
    received = decode(encode_shared(message(1), actors)[0], memory=learners)
    if not (child := os.fork()):
        del received
        os._exit(0)
    os.waitpid(child, 0)
    assert encode_shared(message(2), actors)
    np.testing.assert_equal(received.arrays, message(1).arrays)


def test_a_learner_that_changes_a_fragment_does_not_change_the_next():
    rollouts = [rollout_of("env=CartPole-v1", "actors=1", "views.obs=-3:0") for _ in range(2)]
    for array in rollouts[0].collect().arrays.values():
        array[...] = 0
    rollouts[1].collect()
    np.testing.assert_equal(*(one.collect().arrays for one in rollouts))


def test_an_actor_cannot_cut_the_memory_short(memories):
    with pytest.raises(PermissionError):
        os.truncate(memories[0].path, 0)


@pytest.mark.parametrize(
    "changes",
    [
        *({"slot": slot} for slot in (SLOTS, -1, "0")),
        *({"starts": [0, 0, 0, start]} for start in (-64, 1, 1 << 16, 1 << 63, 8.0, "0")),
        *({"starts": starts} for starts in (None, [0])),
        {"arrays": msgpack.packb([["a", "|u1", [1 << 17]]]), "starts": [0]},
    ],
)
def test_a_message_outside_the_memory_is_refused(memories, changes):
    learners, actors = memories
    (header,), _ = encode_shared(message(1), actors)
    with pytest.raises(ProtocolError, match="outside its shared memory"):
        decode([msgpack.packb(msgpack.unpackb(header) | changes)], memory=learners)


@pytest.mark.parametrize(
    ("is_local", "frame_counts"), [(True, [3, *[1] * SLOTS, 3]), (False, [3] * (SLOTS + 2))]
)
def test_the_socket_carries_what_finds_no_room_in_shared_memory(is_local, frame_counts):
    with ExitStack() as stack:
        server = stack.enter_context(
            closing(Server(Address("127.0.0.1", 0), None, Limits(1 << 20), has_private_socket=True))
        )
        address = server.private_address if is_local else server.address
        client = stack.enter_context(closing(Client(address, None, "test")))
        ((peer, _),) = wait_until(lambda: list(server.receive()))
        server.share_memory(peer, 1 << 16)
        server.send(peer, encode(Welcome({}, {}, 0, 0, 0).to_message()))
        wait_until(client.welcome)
        sent, received = [message(0, size=50_000), *map(message, range(SLOTS + 1))], []
        for one in sent:
            client.send(one)
        wait_until(
            lambda: received.extend(frames for _, frames in server.receive()) or len(received) == len(sent)
        )
        assert list(map(len, received)) == frame_counts
        for one, frames in zip(sent, received, strict=True):
            np.testing.assert_equal(server.decode(peer, frames, None, 1 << 20).arrays, one.arrays)
        assert server.bytes_received == client.bytes_sent


def test_the_local_socket_admits_only_its_own_user(monkeypatch):
    other_user = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    with closing(Server(None, has_private_socket=True)) as server:
        with pytest.raises(RunError, match="No learner"):
            Dialer(server.private_address, None, 0.3).join("test")
        assert not list(server.receive())


@pytest.mark.slow
def test_train_opens_no_port_and_its_actor_shares_memory(commands):
    train = commands.start(
        "train", "env=CartPole-v1", "run_dir=run", "metrics_port=null", "compile=traced", "steps=1e9"
    )
    wait_until(lambda: rows("run") or train.poll() is not None)
    learner = psutil.Process(train.pid)
    assert not learner.net_connections("inet")
    assert any("memfd:distrl" in one.path for one in learner.children()[0].memory_maps())
