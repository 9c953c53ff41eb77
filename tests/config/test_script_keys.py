import functools
import sys
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import pytest
import torch
import wrapping
from commands import summary

import distrl
from distrl.agent.resolution import Request
from distrl.config.sources import gather
from distrl.connectors import Connector
from distrl.connectors.images import Resize
from distrl.core import consent, script_code
from distrl.core.errors import InputError
from distrl.core.trust import UntrustedCode
from distrl.envs.source import EnvSource

CLASSES = """
import gymnasium as gym, numpy as np, torch
import distrl
from distrl.connectors import Connector

class Pay(gym.RewardWrapper):
    def reward(self, reward):
        return 3 * reward

class Counting(Connector):
    seen = 0

    def observation(self, obs, carry):
        return obs

    def export_observation(self, obs, carry):
        return obs

    def learn(self, obs):
        self.seen += len(obs["obs"])

    def state(self):
        return {"seen": np.array(self.seen)}

    def load(self, state):
        self.seen = int(state["seen"])

class Left(Connector):
    def action(self, action, carry):
        return action * 0

    export_action = action

class Wide(torch.nn.Module):
    def __init__(self, shapes, width):
        super().__init__()
        self.layer = torch.nn.Linear(shapes["obs"][0], width)

    def forward(self, inputs):
        return self.layer(inputs["obs"])
"""
TRAINING = """
run = distrl.train(
    env=lambda: gym.make("CartPole-v1"), wrappers=[Pay, lambda env: gym.wrappers.TimeLimit(env, 2)],
    connectors=[Counting], action_connectors=Left, network={"encoder": Wide, "encoder_args": {"width": 5}},
    actors=1, envs_per_actor=2, env_workers=2, compile="eager", steps=16, eval_every=1, run_dir="run",
    ppo={"rollout_length": 8, "epochs": 1},
)
assert distrl.load_policy("run").act([0, 0, 1, 1]) == 0
"""


def request(**keys):
    return Request(gather(None, {"env": "CartPole-v1", **keys}))


def reward_in(made):
    env = EnvSource.of(made.new_run).single()
    env.reset()
    return env.step(0)[1]


def times(factor):
    return lambda env: wrapping.Times(env, factor)


def test_code_that_can_be_imported_is_stored_by_its_name_and_arguments():
    keys = {
        "wrappers": [
            wrapping.plus_one,
            {wrapping.Times: {"factor": 3}},
            functools.partial(wrapping.Times, factor=4),
        ],
        "connectors": [Resize((8, 9))],
        "network.encoder": functools.partial(torch.nn.Linear, bias=False),
    }
    assert gather(None, keys).keys == {
        "wrappers": [
            "wrapping:plus_one",
            {"wrapping:Times": {"factor": 3}},
            {"wrapping:Times": {"factor": 4}},
        ],
        "connectors": [{"resize": {"size": [8, 9]}}],
        "network": {"encoder": "torch.nn.modules.linear:Linear", "encoder_args": {"bias": False}},
    }


def test_each_run_keeps_its_own_lambda_and_an_edit_counts_as_changed_code():
    first, second, again = (request(wrappers=times(factor)) for factor in (2, 5, 2))
    assert (reward_in(first), reward_in(second)) == (2, 5)
    assert (first.run_dir, first.code_digest) == (again.run_dir, again.code_digest)
    assert first.run_dir != second.run_dir and first.code_digest != second.code_digest
    edited = request(wrappers=times(5), resume_changed=True).resumed(first.new_run, first.spaces)
    assert edited.wrappers == second.new_run.wrappers


def test_a_run_keeps_the_values_that_its_class_referred_to_and_the_scripts_class_stays_as_it_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec(CLASSES.replace("3 * reward", "FACTOR * reward"), vars(notebook))
    runs = [request(wrappers=notebook.Pay) for notebook.FACTOR in (2, 5)]
    assert list(map(reward_in, runs)) == [2, 5]
    assert type(EnvSource.of(runs[1].new_run).single()) is notebook.Pay
    notebook.FACTOR = 7
    assert notebook.Pay(gym.make("CartPole-v1")).reward(1) == 7


def test_a_function_as_an_argument_travels_with_its_wrapper():
    assert reward_in(request(wrappers={gym.wrappers.TransformReward: {"func": lambda reward: 7.0}})) == 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"wrappers": [wrapping.Times(gym.make("CartPole-v1"))]}, "instance of Times"),
        ({"wrappers": [lambda: None]}, "too many positional arguments"),
        ({"wrappers": {"gymnasium.wrappers:TransformReward": {"func": abs}}}, "cannot hold"),
        ({"connectors": [lambda obs: obs]}, "should be a class"),
        ({"connectors": [type("Own", (), {})]}, "subclass of distrl.connectors.Connector"),
        ({"network.encoder": torch.nn.Identity()}, "instance of Identity, but should be a class"),
        ({"network.encoder": type("Own", (Connector,), {})}, "subclass of torch.nn.Module"),
    ],
)
def test_what_cannot_serve_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        request(**keys)


def test_a_stored_name_calls_a_scripts_function_only_if_it_is_the_one_that_was_trained_with(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec("def wrap(env): return env", vars(notebook))
    (name,) = gather(None, {"wrappers": [notebook.wrap]}).keys["wrappers"]
    monkeypatch.setattr(script_code, "_kept", {})  # as in a new process
    assert script_code.script_object(name, "wrapper") is notebook.wrap
    exec("def wrap(env): return None", vars(notebook))
    with pytest.raises(InputError, match="this process does not have it"):
        script_code.script_object(name, "wrapper")


def test_a_class_that_the_script_has_imported_needs_the_same_consent_as_under_its_own_name(monkeypatch):
    monkeypatch.setattr(consent, "_given", set())
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec("from shutil import Error; from gymnasium.wrappers import ClipAction, RecordVideo", vars(notebook))
    assert isinstance(EnvSource("Pendulum-v1", {}, ["__main__:ClipAction"]).single(), notebook.ClipAction)
    for entry in ("__main__:Error", {"__main__:RecordVideo": {"video_folder": "made"}}):
        with pytest.raises(UntrustedCode):
            EnvSource("Pendulum-v1", {}, [entry])


@pytest.mark.slow
def test_a_scripts_classes_reach_actors_and_workers_and_no_file(commands, monkeypatch):
    Path("script.py").write_text(CLASSES + TRAINING)
    commands.python("script.py").ends_with(0)
    assert summary("run")["mean_return"] == 6
    assert not any(b"cloudpickle" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())

    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    with pytest.raises(InputError, match=r"connector '__main__:Counting@.*my_connector:Counting"):
        distrl.load_policy("run")
    exec(CLASSES, vars(notebook))
    policy = distrl.load_policy("run")
    assert policy.act([0, 0, 1, 1]) == 0 and policy.connectors["__main__:Counting"].seen == 16
