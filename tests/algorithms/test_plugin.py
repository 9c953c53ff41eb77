"""Algorithms from outside the package. `test_examples.py` trains the example in processes of its own."""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from builders import model_and_collector, resolve
from toy_envs import TAXI

import distrl
from distrl.actor.rollout import Rollout
from distrl.algorithms import ALGORITHMS, plugin
from distrl.checkpoint.directory import RunDirectory
from distrl.core.errors import InputError, RunError
from distrl.core.interfaces import Hardware
from distrl.export.writing import export
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES, algorithm_metrics
from distrl.telemetry.prometheus import Exporter
from distrl.telemetry.stopwatch import Stopwatch

ROOT = Path(__file__).parents[2]
A2C = (ROOT / "examples/a2c.py").read_text()
SMALL = ("env=CartPole-v1", "envs_per_actor=3")


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes the example, with some text replaced, as a module in the working directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new="", added=""):
        assert old in A2C
        Path("mine.py").write_text(A2C.replace(old, new, 1) + added)
        sys.modules.pop("mine", None)
        return "algorithm=mine:A2C"

    yield write
    sys.modules.pop("mine", None)


def trained(*arguments, updates=2):
    model, rollout = model_and_collector(*SMALL, *arguments)
    for _ in range(updates):
        figures = model.update(rollout.collect())
        rollout.load(model.parameters)
    return model, rollout, figures


def saved(model):
    directory = RunDirectory(".")
    directory.save(model.snapshot())
    return directory


def test_the_example_imports_nothing_else_of_ours_and_the_manual_has_every_public_name():
    assert re.findall(r"^.*import.*distrl.*$|^from distrl.*$", A2C, re.M) == [
        "from distrl.algorithms import plugin"
    ]
    assert set(re.findall(r"plugin\.(\w+)", A2C)) <= set(plugin.__all__)
    manual = (ROOT / "docs/how-to/new-algorithm.md").read_text()
    assert [name for name in plugin.__all__ if not re.search(rf"`{name}\b", manual)] == []


def test_its_section_is_typed_and_checked_like_our_own(mine):
    config, _ = resolve("env=CartPole-v1", mine(), "a2c.envs=6", "a2c.learning_rate=1e-4", "actors=2")
    assert (config.a2c.learning_rate.at(0.5), config.envs_per_actor) == (1e-4, 3)
    assert "mine:A2C" not in list(ALGORITHMS)
    for argument, message in {
        "a2c.gae_lambda=2": "a2c.gae_lambda is 2, but should be less than or equal to 1",
        "a2c.rollout=8": "Did you mean 'a2c.rollout_length'?",
        "ppo.epochs=3": "ppo.epochs is for algorithm=ppo",
        "env=Pendulum-v1": "This A2C needs Discrete actions",
    }.items():
        with pytest.raises(InputError, match=re.escape(message)):
            resolve(*SMALL, "algorithm=mine:A2C", argument)


def test_its_metrics_reach_prometheus(mine):
    *_, figures = trained(mine(), updates=1)
    exporter = Exporter(algorithm_metrics(ALGORITHMS["mine:A2C"].metrics), "127.0.0.1", None)
    exporter.metric_values = figures
    served = {family.name: family.samples[0].value for family in exporter.collect()}
    assert served["distrl_entropy"] == pytest.approx(np.log(2), abs=1e-3)


def test_a_resumed_learner_makes_the_very_update_that_the_first_would_have(mine):
    drawing = "self.rng = __import__('numpy').random.default_rng(0)\n        self.gamma ="
    model, rollout, _ = trained(mine("self.gamma =", drawing))
    model._learning._own.rng.random()
    stored = saved(model).latest()
    resumed = TrainState(stored.config, stored.spaces, Hardware("cpu", "eager"), stored)
    batch = rollout.collect()
    assert resumed.update(batch) == model.update(batch)
    np.testing.assert_equal(resumed.snapshot().learning, model.snapshot().learning)


def test_the_seed_decides_the_first_weights(mine):
    algorithm = mine()
    first, again, other = (
        model_and_collector(*SMALL, algorithm, f"seed={seed}")[0].parameters.weights.flat
        for seed in (1, 1, 2)
    )
    assert (first == again).all() and (first != other).any()


def test_a_loaded_policy_acts_as_the_learners_network_does(mine):
    model, *_ = trained(mine(), "normalize_observations=false")
    saved(model)
    before = torch.get_rng_state()
    policy = distrl.load_policy(".")
    assert torch.equal(torch.get_rng_state(), before)
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    best = model._learning._own.policy({"obs": observations}).argmax(1).tolist()
    assert [policy.act(one) for one in observations] == best and set(best) == {0, 1}


def test_the_example_keeps_to_masks_and_records_its_probabilities(mine):
    _, rollout, _ = trained(mine(), f"env={TAXI}")
    batch = rollout.collect()
    assert np.take_along_axis(batch["action_mask"], batch["action"][..., None], 2).all()
    _, rollout = model_and_collector(*SMALL, "algorithm=mine:A2C", "record=true", "a2c.rollout_length=99")
    rollout.collect()
    np.testing.assert_allclose(rollout.recorder.chunks()[0]["log_prob"], np.log(0.5), atol=0.05)


def test_a_stored_run_names_the_code_that_has_changed_or_is_missing(mine):
    saved(trained(mine())[0])
    mine("plugin.Network(task, task.actions.size)", "plugin.Network(task, 7)")
    with pytest.raises(InputError, match=r"is \[2, 64\] in the weights, but \[7, 64\] in this Network"):
        distrl.load_policy(".")
    Path("mine.py").unlink()
    del sys.modules["mine"]
    with pytest.raises(InputError, match=r"safetensors: algorithm 'mine:A2C': there is no module 'mine'"):
        distrl.load_policy(".")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a2c", "or your own as module:Class"),
        ("mime:A2C", "there is no module 'mime'"),
        ("__main__:A2C", "actors cannot import '__main__'"),
        ("mine:A3C", "no such class. Did you mean 'A2C'?"),
        ("mine:A2CActing", "should be a subclass of distrl.algorithms.plugin.Algorithm"),
    ],
)
def test_a_name_that_leads_to_no_algorithm_is_refused(mine, name, message):
    mine()
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(*SMALL, f"algorithm={name}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def demand(", "def demands(", "lacks these methods: demand"),
        ("    @staticmethod\n", "", "`total_envs` before it is built"),
        ('section = "a2c"', "", "should name its section"),
        *(
            ('section = "a2c"', f'section = "{name}"', f"has the section '{name}'. Give it a name")
            for name in ("ppo", "network", "seed", "plain", "my.own", "model_x")
        ),
        ("settings_type = A2CSettings", "settings_type = dict", "as its `settings_type`"),
        ("Fraction = 0.95", "Fraction", "has no default for a2c.gae_lambda"),
        ('"The critic\'s mean squared error."', "1", "a dict of names and meanings"),
        *(
            ('"entropy": "E', f'"{name}": "E', f"has the metric '{name}'. Give it a name")
            for name in ("mean_return", "env_steps_total", "format", "my loss")
        ),
        ("fragments, max_lag=0", "fragments / 2, max_lag=0", "A2C.demand returned Demand("),
        ("return A2CActing(", "A2CActing(", "A2C.acting returned None, but should return Acting"),
        (
            "(self.rng)[:, 0]",
            "(self.rng)",
            "A2CActing.explore returned 'action' of the shape [3, 1], not [3]",
        ),
        (
            '{"action": self',
            '{"move": self',
            "returned ['move'], but the algorithm's `columns` are ['action']",
        ),
        ('"entropy": entropy', '"kl": entropy', "returned 'kl'. Add that to the algorithm's `metrics`"),
        ('"entropy": entropy', '"entropy": values', "should return one number as 'entropy'"),
        (
            "    def demand(",
            "    columns = staticmethod(lambda _, actions, __: "
            "{'action': actions.column, 'reward': plugin.Column(())})\n    def demand(",
            "has 'reward', which is taken",
        ),
        (
            "    def rows(",
            "    def state(self): return {'count': 3}\n    def rows(",
            "should give 'count' as a NumPy array",
        ),
    ],
)
def test_a_class_that_breaks_the_interface_is_told_how(mine, old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        trained(mine(old, new), updates=1)[0].snapshot()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import torch", "import torch; 1 / 0", r"mine\.py\", line 5"),
        ("self.optimizer.step()", "1 / 0", r"in update\n.*1 / 0"),
        ("def exploit(", "def exploits(", "abstract class A2CActing .*exploit"),
    ],
)
def test_a_fault_in_its_code_shows_its_lines_and_not_ours(mine, old, new, message):
    with pytest.raises(RunError, match=message) as failure:
        trained(mine(old, new), updates=1)
    assert str(failure.value).startswith("The algorithm 'mine:A2C' failed")
    assert "guards.py" not in str(failure.value)


def test_without_retrace_recording_says_what_to_add(mine):
    config, spaces = resolve(*SMALL, mine("def retrace(", "def unused("), "record=true")
    rollout = Rollout(config, spaces, 0, Stopwatch(*ACTOR_PHASES))
    rollout.load(TrainState(config, spaces, Hardware("cpu", "eager"), None).parameters)
    rollout.collect()
    with pytest.raises(InputError, match=re.escape("A2CActing has no retrace(inputs, action)")):
        rollout.recorder.chunks()


@pytest.mark.slow
def test_the_manuals_class_can_be_exported_and_the_plain_example_says_what_to_add(mine):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/new-algorithm.md").read_text(), re.S)
    mine(added=code.replace("from examples.a2c import A2C, A2CActing", ""))
    with pytest.raises(InputError, match="does not offer export"):
        export(trained("algorithm=mine:A2C", updates=1)[0].snapshot(), Path("policy.onnx"))
    model, *_ = trained("algorithm=mine:ExportedA2C")
    export(saved(model).latest(), Path("policy.onnx"))
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], {"obs": observations})
    assert actions.tolist() == list(map(distrl.load_policy(".").act, observations))


def test_a_new_run_inherits_the_networks_and_not_the_optimisers_moments(mine):
    old = trained(mine())[0].snapshot()
    new = TrainState(old.config, old.spaces, Hardware("cpu", "eager"), None)
    new._learning.inherit(old.learning)
    networks = {name: one for name, one in old.learning.items() if name.startswith(("policy/", "critic/"))}
    assert len(networks) < len(old.learning)
    state = new._learning.state()
    del state["optimizer/groups"]
    np.testing.assert_equal(state, networks)


def test_a_policy_smaller_than_network_hidden_is_not_taken_for_a_damaged_one(mine):
    task = "task = replace(task, network=task.network.model_copy(update={'hidden': (2,)}))\n        "
    built = "super().__init__(settings, task)"
    model, *_ = trained(mine(built, task + built, "from dataclasses import replace\n"))
    assert sum(one.size for one in saved(model).latest().policy.values()) == 16


class Assorted(plugin.Learning):
    def __init__(self):
        self.policy, self.log_alpha, self.mean = (
            torch.nn.Linear(1, 1),
            torch.nn.Parameter(torch.zeros(())),
            torch.zeros(2),
        )
        self.critics = [torch.nn.Linear(1, 1), {"target": torch.nn.Linear(1, 1)}]
        self.mask, self.noise = torch.tensor([0, -torch.inf]), torch.Generator()
        self.optimizer = torch.optim.Adam([self.log_alpha, *self.critics[0].parameters()], 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)

    def update(self, batch=None, progress=0):
        seen = torch.rand(1, generator=self.noise)
        loss = (self.critics[0](seen) + self.critics[1]["target"](seen) + self.log_alpha).square().sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.mean += seen
        return {"loss": loss.item(), "mean": self.mean[0].item(), "lr": self.optimizer.param_groups[0]["lr"]}


def test_tensors_modules_in_containers_and_a_changed_learning_rate_are_resumed():
    first, resumed = Assorted(), Assorted()
    for _ in range(3):
        first.update()
    assert all(np.isfinite(one).all() for one in first.state().values())
    resumed.load(first.state())
    assert [resumed.update() for _ in range(3)] == [first.update() for _ in range(3)]


def test_a_checkpoint_with_only_modules_and_moments_still_resumes():
    first, resumed = Assorted(), Assorted()
    first.update()
    resumed.load(
        {name: one for name, one in first.state().items() if re.match(r"policy/|optimizer/\d", name)}
    )
    assert torch.equal(resumed.policy.weight, first.policy.weight) and len(resumed.optimizer.state) == 3
