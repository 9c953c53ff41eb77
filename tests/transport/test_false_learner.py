"""A whole actor, and a learner that damages one of its messages. `FUZZ_FACTOR=50` tries that many more."""

import functools
import os
import threading
from contextlib import closing

import numpy as np
import pytest
from builders import resolve
from capped import run_capped
from wire_mutations import mutated_frames

from distrl.actor.launcher import ActorOptions
from distrl.actor.loop import run_actor
from distrl.core.errors import DistrlError
from distrl.core.interfaces import Hardware
from distrl.learner.state import TrainState
from distrl.transport.address import Address
from distrl.transport.messages import FINISH, Credit, EvalRequest, Welcome, calls_message, parameters_message
from distrl.transport.server import Server
from distrl.transport.wire import decode, encode


@functools.cache
def script():
    config, spaces = resolve("env=CartPole-v1", "actors=1", "envs_per_actor=2", "ppo.rollout_length=8")
    parameters = TrainState(config, spaces, Hardware("cpu", "eager"), None).parameters
    welcome = Welcome(config.plain(), spaces.model_dump(), 0, 1, 0).to_message()
    evaluate = EvalRequest(parameters, 0, 1, 10).to_message(0)
    return [welcome, parameters_message(parameters), Credit(0).to_message(), evaluate]


def work_for_a_false_learner(seed):
    """Returns the actor's error, if it had one."""
    rng = np.random.default_rng(seed)
    messages, damaged = list(map(encode, script())), int(rng.choice([0, 0, 1, 1, 2, 3]))
    messages[damaged] = mutated_frames(rng, script()[damaged])
    return work_for([messages[0], *[encode(script()[0])] * (damaged == 0), *messages[1:]])


def work_for(messages):
    is_over = threading.Event()

    def serve():
        """A whole request follows, in case the actor has passed over a damaged one."""
        while not is_over.is_set():
            server.wait(0.01)
            for peer, frames in server.receive():
                if (kind := decode(frames).kind) == "hello":
                    for one in messages:
                        server.send(peer, one)
                    server.send(peer, encode(script()[3]))
                elif kind == "evaluation":
                    server.send(peer, encode(FINISH))

    with closing(Server(Address("127.0.0.1", 0))) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        try:
            run_actor(ActorOptions(str(server.address), None, "127.0.0.1", None))
        except DistrlError as error:
            return str(error)
        finally:
            is_over.set()
            thread.join()
    return None


@pytest.mark.slow
def test_an_actor_ends_with_a_plain_error_or_works_on():
    errors = run_capped(work_for_a_false_learner, range(60 * int(os.environ.get("FUZZ_FACTOR", 1))))
    assert None in errors and any(errors)
    assert not any("Traceback" in error for error in errors if error)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (b'[{"method": "set_wrapper_attr", "args": ["a", 1], "keywords": {}}]', "set DISTRL_TRUST=call:"),
        (b'[{"method": "__init__", "args": [], "keywords": {}}]', "set DISTRL_TRUST=call:"),
        (b'[{"method": "a", "args": 1}]', "calls are malformed"),
        (b"[" * 10_000, "calls are malformed"),
    ],
    ids=["installed", "private", "malformed", "deep"],
)
def test_a_learner_without_keys_cannot_call_the_methods_of_an_installed_environment(calls, message):
    assert message in work_for(list(map(encode, [script()[0], calls_message(calls)])))
