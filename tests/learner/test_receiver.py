"""The loop beside its threads, with a real socket, and a device that ends an update when the test says so."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zmq
from builders import random_fragment, resolve
from commands import PATIENCE, wait_until
from dataless import Traffic

from distrl.algorithms.ppo import PPO
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.saver import Saver
from distrl.compute.flat import DownloadedWeights
from distrl.core import heartbeat
from distrl.core.interfaces import Hardware
from distrl.core.parameters import Weights
from distrl.core.ranks import ALONE
from distrl.learner.evaluator import Evaluator
from distrl.learner.loop import learn
from distrl.learner.receiver import BufferPool, Receiver
from distrl.learner.server import ActorServer
from distrl.learner.state import Diverged, PendingUpdates, TrainState
from distrl.transport.address import Address
from distrl.transport.messages import READY, Delivery, Hello
from distrl.transport.server import Server
from distrl.transport.wire import decode, encode

KEYS = ("env=CartPole-v1", "actors=1", "envs_per_actor=2", "ppo.rollout_length=8", "network.hidden=[2]")


class LateWeights(Weights):
    is_ready = False

    def __init__(self, value):
        super().__init__(np.full(100, value, np.float32), {"w": (100,)})
        self.arrival = threading.Event()

    @property
    def flat(self):
        assert self.arrival.wait(PATIENCE)
        return self._flat


class LateLearning:
    replay_store, is_sharded = None, True

    def __init__(self):
        self.versions, self.losses = [LateWeights(0)], {}
        self.versions[0].arrival.set()
        self.values, self.preparers = {}, []

    def prepare(self, batch):
        self.preparers.append(threading.current_thread().name)
        return batch

    def update(self, batch, progress):
        version = len(self.versions)
        self.versions.append(LateWeights(self.values.get(version, version)))
        return {"kl": self.losses.get(version, 0.0)}

    def weights(self):
        return self.versions[-1]

    def state(self):
        return {}


@pytest.fixture
def run(monkeypatch):
    """The loop on a thread, and a bare socket that plays its actor."""
    learning, stop = LateLearning(), threading.Event()
    monkeypatch.setattr(PPO, "learning", lambda *_: learning)
    config, spaces = resolve(*KEYS, "ppo.max_lag=2")
    state, directory = TrainState(config, spaces, Hardware("cpu", "eager"), None), RunDirectory(".")
    with ExitStack() as stack:
        server = stack.enter_context(closing(Server(Address("127.0.0.1", 0))))
        peer = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        peer.linger, peer.rcvtimeo = 0, PATIENCE * 1000
        peer.connect(str(server.address))
        actors, pending = ActorServer(server, config, spaces, 1), PendingUpdates(state)
        receiver = stack.enter_context(closing(Receiver(actors, lambda batch: learning.prepare(batch))))
        saver = stack.enter_context(closing(Saver(directory, 1e9, pending.snapshot, [])))
        pending.on_checked, reporter = (
            saver.note_update,
            SimpleNamespace(report=lambda: None, wants_stop=False),
        )
        evaluator = Evaluator(config, state, pending, actors, ALONE, None)
        arguments = config, state, pending, receiver, evaluator, reporter, saver.save_if_due, stop.is_set
        loop = stack.enter_context(ThreadPoolExecutor(1)).submit(learn, *arguments)
        stack.callback(lambda: wait_until(lambda: end_all_updates(learning) or loop.done()))
        stack.callback(stop.set)
        for message in (Hello("test").to_message(), READY):
            peer.send_multipart(encode(message))
        assert [kind for kind, _ in received(peer, 5)] == ["welcome", "parameters", *["credit"] * 3]
        yield SimpleNamespace(**locals())


def end_all_updates(learning):
    for weights in learning.versions:
        weights.arrival.set()


def received(peer, count):
    messages = []
    while len(messages) < count:
        if (message := decode(peer.recv_multipart())).kind != "heartbeat":
            messages.append((message.kind, message.fields.get("version")))
    return messages


def gets_only_heartbeats(peer):
    """Two, as the first may have been sent long ago."""
    return [decode(peer.recv_multipart()).kind for _ in range(2)] == ["heartbeat"] * 2


def deliver(peer, *credits):
    for credit in credits:
        fragment = random_fragment(np.random.default_rng(0), 8, 2)
        fragment["episode_return"][:] = credit  # each policy is the best so far
        peer.send_multipart(encode(Delivery(credit, fragment, {}, {}, False).to_message()))


def test_the_host_runs_one_batch_ahead_and_credits_wait_for_the_weights(run):
    deliver(run.peer, 0, 1, 2)
    wait_until(lambda: len(run.learning.preparers) == 3 and run.state.progress.version == 2)
    assert gets_only_heartbeats(run.peer)
    assert (run.state.progress.version, run.learning.preparers) == (2, ["batches_0"] * 3)
    assert heartbeat.silent_seconds() > 0.3  # a device that hangs is a stall
    run.learning.versions[1].arrival.set()
    assert received(run.peer, 2) == [("parameters", 1), ("credit", None)]
    wait_until(lambda: run.state.progress.version == 3)
    assert run.pending.stopwatch.seconds["update"] > 0.3
    assert run.actors.metric_values()["discarded_steps/stale"] == 0


def test_weights_that_prove_not_finite_reach_no_actor_and_no_file(run):
    run.learning.values[2] = run.learning.losses[2] = np.nan
    deliver(run.peer, 0, 1, 2)
    wait_until(lambda: end_all_updates(run.learning) or run.loop.done())
    with pytest.raises(Diverged, match="Update 2 gave NaN or infinity in kl, the weights"):
        run.loop.result()
    assert received(run.peer, 2) == [("parameters", 1), ("credit", None)]
    assert gets_only_heartbeats(run.peer)
    assert (run.state.is_consistent, run.state.progress.env_steps) == (False, 16)
    (run.directory.path / "checkpoints").mkdir()
    run.saver.save_best(run.state.progress.version)
    assert set(run.directory.best().policy["w"]) == {1}


def test_a_checkpoint_first_reads_the_metrics_of_every_update(run):
    run.learning.losses[1] = np.inf
    deliver(run.peer, 0, 1)
    wait_until(lambda: end_all_updates(run.learning) or run.state.progress.version == 2)
    run.stop.set()
    wait_until(lambda: end_all_updates(run.learning) or run.loop.done())
    with pytest.raises(Diverged, match=r"Update 1 gave NaN or infinity in kl\."):
        run.saver.save()
    run.saver.save_best(run.state.progress.version)
    assert not (run.directory.path / "checkpoints").exists()


def test_the_actors_are_served_while_a_batch_is_prepared(run):
    deliver(run.peer, 0)
    wait_until(lambda: run.state.progress.version == 1)
    began, may_end = threading.Event(), threading.Event()
    run.learning.prepare = lambda batch: (began.set() or may_end.wait(PATIENCE)) and batch
    deliver(run.peer, 1)
    assert began.wait(PATIENCE)
    end_all_updates(run.learning)
    assert received(run.peer, 2) == [("parameters", 1), ("credit", None)]
    may_end.set()


def test_a_batchs_memory_is_reused_only_when_nothing_refers_to_it():
    def make():
        return pool.empty((4096, 1024), np.dtype("float32"))

    pool = BufferPool()
    kept = torch.from_numpy(make()[0].view(np.uint8))
    address = kept.data_ptr()
    assert make().ctypes.data != address
    del kept
    assert make().ctypes.data == address


def test_an_error_while_a_batch_is_prepared_is_raised_by_the_loop(run):
    run.learning.prepare = lambda batch: 1 / 0
    deliver(run.peer, 0)
    assert isinstance(run.loop.exception(PATIENCE), ZeroDivisionError)


def test_updates_read_nothing_back_and_a_report_reads_all_their_metrics_at_once(monkeypatch):
    weight = torch.zeros(3, device="meta")
    learning = SimpleNamespace(
        replay_store=None,
        is_sharded=True,
        prepare=None,
        update=lambda batch, progress: {"kl": weight.sum(), "epochs": weight.argmax(), "learning_rate": 0.5},
        weights=lambda: DownloadedWeights({"w": weight}),
    )
    monkeypatch.setattr(PPO, "learning", lambda *_: learning)
    with Traffic() as traffic:
        state = TrainState(*resolve(*KEYS), Hardware("meta", "eager"), None)
        pending = PendingUpdates(state)
        for seed in range(5):
            pending.add(state.update(random_fragment(np.random.default_rng(seed), 8, 2)), 0)
        assert traffic.read_backs == []
        pending.check(running=0)
        assert traffic.read_backs == [4 * (3 + 1)] * 5  # the weights, and whether they are finite
        traffic.clear()
        pending.read()
        assert traffic.read_backs == [4 * 2 * 5]
    assert pending.latest == {"kl": 0, "epochs": 0, "learning_rate": 0.5, "policy_lag": 0}
