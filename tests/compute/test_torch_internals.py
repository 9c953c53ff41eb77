"""On a torch that is too new, each use of a private interface has a plain path with equal results."""

import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import model_and_collector
from commands import free_port
from every_algorithm import CASES
from ranks import listeners

import distrl
from distrl.compute import step, torch_internals
from distrl.compute.group import DistributedRanks
from distrl.core.specs import Column
from distrl.core.views import Inputs
from distrl.networks.settings import NetworkSettings
from distrl.networks.torch_acting import CpuTower
from distrl.networks.tower import Tower, frozen_tower


@pytest.fixture
def upgrade_torch(monkeypatch):
    """After a call, torch seems too new, and its private interfaces are gone."""

    def upgrade():
        major, minor = torch_internals.NEWEST_TORCH
        monkeypatch.setattr(torch, "__version__", f"{major}.{minor + 1}.0+cpu")
        for name in ("_C", "_onednn"):
            monkeypatch.setattr(torch_internals, name, None)
        monkeypatch.setattr("torch.utils._python_dispatch.TorchDispatchMode", None)
        monkeypatch.setattr("distrl.compute.group.gloo_on_address", None)
        step._warn_of_newer_torch.cache_clear()

    return upgrade


def test_no_other_module_uses_a_private_interface():
    private = re.compile(r"\btorch(\.\w+)*\.(_[A-Za-z]|jit\b)|\._schema\b")
    sources = Path(distrl.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["torch_internals.py"]


def test_training_and_the_fused_adam_step_do_not_import_dynamo(tmp_path):
    """That import takes longer than a short run, and many of torch's public functions start it."""
    program = """
import sys, torch, distrl
from distrl.compute.optimizer import AdamState, fused_adam_step
keys = {"steps": 64, "actors": 1, "envs_per_actor": 2, "ppo": {"rollout_length": 16}}
distrl.train(env="CartPole-v1", compile="traced", deterministic=True, **keys)
fused_adam_step(weights := torch.ones(3), torch.ones(3), AdamState.zeros_like(weights), 0.1)
assert "distrl.compute.cpu.step" in sys.modules and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("case", ["ppo", "sac"])
def test_steps_run_eagerly_to_the_same_weights_with_one_warning(case, upgrade_torch, caplog):
    traced, rollout = model_and_collector(*CASES[case], mode="traced")
    batches = [rollout.collect() for _ in range(2)]
    for batch in batches:
        traced.update(batch)
    upgrade_torch()
    plain, _ = model_and_collector(*CASES[case], mode="native")
    assert [float(plain.update(batch)["native_step"]) for batch in batches] == [0, 0]
    assert (plain.parameters.weights.flat == traced.parameters.weights.flat).all()
    assert step.CompiledStep(torch.exp, [torch.ones(1)], "auto").form == "eager"
    assert ["has not been tested with torch" in message for message in caplog.messages] == [True]


def test_a_tower_acts_alike_without_packed_weights(upgrade_torch):
    columns = {"obs": Column((36, 36, 3), "uint8", kind="image")}
    shape = Inputs(columns, columns), 2, NetworkSettings(encoder="nature_cnn")
    weights = {name: one.detach().numpy() for name, one in Tower(*shape, 1.0).named_parameters("policy")}
    images = np.random.default_rng(0).integers(256, size=(3, 36, 36, 3), dtype=np.uint8)

    def outputs():
        tower = CpuTower(frozen_tower(*shape))
        tower.load(weights, "policy")
        return tower({"obs": images}, None)[0]

    packed = outputs()
    upgrade_torch()
    np.testing.assert_allclose(outputs(), packed, atol=1e-5)


@pytest.mark.parametrize("is_newer", [False, True])
def test_ranks_listen_on_loopback_alone(is_newer, upgrade_torch, monkeypatch):
    port = free_port()
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    if is_newer:
        upgrade_torch()
    before = set(listeners(os.getpid()))
    with closing(DistributedRanks("cpu", 60)) as ranks:
        assert [host for host, _ in set(listeners(os.getpid())) - before] == ["127.0.0.1"] * 3
        assert ranks.sum(torch.tensor(2.0), 0.5).item() == 1
    assert "GLOO_SOCKET_IFNAME" not in os.environ
