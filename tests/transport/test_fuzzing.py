"""Damaged messages, in a process with a cap on memory and time. `FUZZ_FACTOR=50` tries that many more."""

import functools
import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgpack
import numpy as np
import pytest
import raw_peer
import zmq
from builders import resolve
from capped import run_capped
from commands import PATIENCE, free_port, wait_until
from wire_mutations import mutated_bytes, mutated_frames, pick

import distrl
from distrl.actor.rollout import Rollout
from distrl.agent.spec import AgentSpec
from distrl.config.sources import UserConfig
from distrl.config.validation import validate
from distrl.core.errors import RunError
from distrl.core.interfaces import Hardware
from distrl.core.parameters import Parameters, Weights
from distrl.core.spaces import Spaces
from distrl.learner.distributed.rank_info import SINGLE_RANK
from distrl.learner.server import ActorServer, open_server
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch
from distrl.transport.address import Address
from distrl.transport.client import Client
from distrl.transport.compression import find_codec
from distrl.transport.messages import (
    HEARTBEAT,
    READY,
    Credit,
    Delivery,
    EvalRequest,
    EvalResult,
    Failure,
    Hello,
    ModuleDigest,
    Refusal,
    Welcome,
    episodes_message,
    memory_message,
    parameters_message,
    read_parameters,
)
from distrl.transport.server import Server
from distrl.transport.shared_memory import open_memory
from distrl.transport.wire import decode, encode, encode_shared

FACTOR = int(os.environ.get("FUZZ_FACTOR", 1))
HELLO = Hello("test").to_message()
RUNS = {
    "ppo": {"env": "CartPole-v1", "envs_per_actor": 4, "ppo": {"rollout_length": 70, "epochs": 1}},
    "discrete": {"env": "FrozenLake-v1", "envs_per_actor": 4, "ppo": {"rollout_length": 16, "epochs": 1}},
    "ddpg": {
        "env": "Pendulum-v1",
        "algorithm": "ddpg",
        "ddpg": {"warmup_steps": 100, "updates_per_step": 0.05},
    },
}


def delivery(credit, fragment):
    return Delivery(credit, fragment, {"env": 0.1}, {"x": (1.0, 2.0)}, False).to_message()


def others_of_an_actor():
    return [HELLO, READY, Failure("it broke").to_message(), EvalResult(2, 1.0, 0.5, 0, None).to_message(0)]


@functools.cache
def prepared(compression):
    keys = (
        "env=CartPole-v1",
        "actors=1",
        "envs_per_actor=4",
        "ppo.rollout_length=70",
        "listen=tcp://127.0.0.1:0",
    )
    config, spaces = resolve(*keys, f"compression={compression}")
    parameters = TrainState(config, spaces, Hardware("cpu", "eager"), None).parameters
    with closing(Rollout(config, spaces, 7, Stopwatch(*ACTOR_PHASES))) as rollout:
        rollout.load(parameters)
        fragment = rollout.collect()
    fragment["obs"][20:] = 0  # so that it is worth compressing
    return config, spaces, parameters, fragment


def feed_a_learners_socket(case):
    """Returns how many messages were refused, and how many fragments came through."""
    way, seed = case
    rng, is_local = np.random.default_rng(seed), way == "shared memory"
    config, spaces, parameters, fragment = prepared("none" if is_local else way)
    codec, spec, taken = find_codec(config.compression), AgentSpec(config, spaces).fragment_spec, 0
    with closing(open_server(config, spaces, is_local, SINGLE_RANK)) as server, zmq.Context() as context:
        actors = ActorServer(server, config, spaces, 1)
        actors.publish(parameters)

        def exchange(peer, frames):
            """Returns once the learner has dealt with them."""
            before = server.bytes_received
            peer.send_multipart(frames)
            while server.bytes_received == before and any(map(len, frames)):
                actors.wait(0.01)
                actors.serve()

        def awaited(peer, kind):
            while not peer.poll(1) or (message := decode(peer.recv_multipart())).kind != kind:
                actors.serve()
            return message

        for _ in range(60):
            with context.socket(zmq.DEALER) as peer:
                peer.linger, encoder = 0, encode
                peer.connect(str(server.private_address if is_local else server.address))
                exchange(peer, encode(HELLO))
                if is_local:
                    memory = open_memory(awaited(peer, "memory").fields["path"])
                    encoder = functools.partial(shared_or_not, memory)
                exchange(peer, encode(READY))
                sent = delivery(awaited(peer, "credit").fields["number"], fragment)
                if rng.random() < 0.2:
                    actors.evaluations.submit(EvalRequest(parameters, 0, 2, 10), is_awaited=False)
                    number = awaited(peer, "evaluate").fields["number"]
                    sent = pick(
                        rng, [*others_of_an_actor(), EvalResult(2, 1.0, 0.5, 0, None).to_message(number)]
                    )
                exchange(peer, mutated_frames(rng, sent, codec, encoder))
                while actors.has_batch():
                    for one in actors.take():
                        spec.check(one, has_finite_observations=is_local)
                        assert all(0 <= length < 2**50 for length in one["episode_length"])
                        taken += 1
                    actors.publish(parameters)
                json.dumps(actors.metric_values() | actors.stats.info_means(), allow_nan=False)
                if actors.size:
                    exchange(peer, encode(Failure("it leaves").to_message()))
        return actors.stats.refusals.count, taken


def shared_or_not(memory, message, codec):
    shared = message.arrays and encode_shared(message, memory)
    return shared[0] if shared else encode(message)


@pytest.mark.slow
def test_a_learners_socket_refuses_a_damaged_message_or_takes_one_that_is_fit_to_train_on():
    cases = itertools.product(["none", "lz4", "zstd", "shared memory"], range(2 * FACTOR))
    for refused, taken in run_capped(feed_a_learners_socket, cases):
        assert refused and taken


def feed_an_actors_socket(seed):
    """Returns how many messages were refused."""
    rng, refused = np.random.default_rng(seed), 0
    weights = Weights(np.arange(2006, dtype="f4"), {"a": (2, 3), "b": (2000,)})
    parameters = Parameters(3, weights, {"mean": np.zeros(4)})
    kinds = [
        Welcome({"env": "x"}, {"agents": []}, 1, 2, 3, [ModuleDigest("m", "c", ["n"], "u")]).to_message(),
        *(parameters_message(parameters), EvalRequest(parameters, 0, 2, 10).to_message(0)) * 2,
        *(Credit(1).to_message(), memory_message("absent"), Refusal("no").to_message(), HEARTBEAT),
    ]
    with closing(Server(None, has_private_socket=True)) as server:
        client = Client(server.private_address, None, "test")
        ((peer, _),) = wait_until(lambda: list(server.receive()))
        with closing(client):
            for number in range(1000, 1500):
                server.send(peer, mutated_frames(rng, pick(rng, kinds)))
                for one in (parameters_message(parameters), Credit(number).to_message()):
                    server.send(peer, encode(one))
                task = None
                while task != (number,):
                    try:
                        task = client.next_task(newest=False)
                    except RunError as error:
                        assert (
                            str(error).startswith("Cannot work with the learner") and str(error).isprintable()
                        )
                        refused += 1
                    if task and not isinstance(task, Credit):
                        request = task[1]
                        assert request.parameters.weights.named() and min(request[1:]) >= 0
                    if welcome := client._welcome:
                        assert all(0 <= one < 2**32 for one in (welcome.first_seed, welcome.seat))
    return refused


@pytest.mark.slow
def test_an_actors_socket_refuses_a_damaged_message_in_a_plain_sentence_or_takes_it():
    assert all(0 < refused < 500 for refused in run_capped(feed_an_actors_socket, range(2 * FACTOR)))


def pester(address, rng):
    """One connection: damage to ZeroMQ's own framing, or an actor that does all well but its last message."""
    if rng.random() < 0.3:
        stream = raw_peer.greeting() + raw_peer.ready() + raw_peer.frame(b"\x04PING\0\0", raw_peer.COMMAND)
        with raw_peer.dial(address, mutated_bytes(rng, stream + raw_peer.message(encode(HELLO))) or b"x"):
            return
    with raw_peer.dial(address) as connection, connection.makefile("rb") as stream:

        def awaited(*kinds):
            while (message := decode(raw_peer.read_message(stream))).kind not in kinds:
                pass
            return message

        connection.sendall(raw_peer.message(encode(HELLO)))
        welcome = Welcome.from_message(awaited("welcome"))
        connection.sendall(raw_peer.message(encode(READY)))
        parameters, credit = read_parameters(awaited("parameters")), awaited("credit").fields["number"]
        config, spaces = validate(UserConfig(welcome.config, "test")), Spaces.model_validate(welcome.spaces)
        with closing(Rollout(config, spaces, welcome.first_seed, Stopwatch(*ACTOR_PHASES))) as rollout:
            rollout.load(parameters)
            fragment, chunks = delivery(credit, rollout.collect()), rollout.recorder.chunks()
        sent = pick(rng, [*[fragment] * 8, *[episodes_message(chunks[0])] * 3, *others_of_an_actor()])
        frames = mutated_frames(rng, sent, find_codec(config.compression), spares_values=True)
        connection.sendall(raw_peer.message(frames) + raw_peer.message(encode(Failure("bye").to_message())))
        connection.sendall(
            raw_peer.message([msgpack.packb({"protocol": 0})]) + raw_peer.message(encode(HELLO))
        )
        awaited("welcome")  # so all before it has been read
        connection.sendall(raw_peer.message(encode(Failure("bye").to_message())))


def pester_a_training_run(case):
    """Returns the last row of metrics, after more training than the pestering saw."""
    name, seed, connections = case
    address, rng, rows = Address("127.0.0.1", free_port()), np.random.default_rng(seed), []
    has_started, updates_at_end = threading.Event(), []

    def pester_all():
        assert has_started.wait(PATIENCE)
        for _ in range(connections):
            pester(address, rng)

    def watch(row):
        has_started.set()
        rows.append(row)
        if pestering.done():
            updates_at_end.append(row["updates"])
        return bool(updates_at_end) and row["updates"] > updates_at_end[0] + 2

    with ThreadPoolExecutor(1) as pool:
        pestering = pool.submit(pester_all)
        keys = {"actors": 1, "steps": 10**9, "record": True, "compile": "eager", "compression": "lz4"}
        distrl.train(RUNS[name], callback=watch, listen=str(address), run_dir=f"{name}-{seed}", **keys)
        pestering.result()
    return rows[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS if FACTOR > 1 else ["ppo"])
def test_a_learner_goes_on_training_while_peers_send_it_damaged_messages(name):
    (row,) = run_capped(pester_a_training_run, [(name, 0, 40 * FACTOR)], 1024, 30 * FACTOR)
    assert row["refused_messages"] > 5 and row["actor_restarts"] == 0
