from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import resolve
from dataless import Traffic

from distrl.actor.rollout import acting_device
from distrl.agent.spec import AgentSpec
from distrl.compute.device import convolution_dtype
from distrl.core.interfaces import Hardware, Task
from distrl.core.specs import Column
from distrl.core.views import Inputs
from distrl.learner.state import TrainState
from distrl.networks.acting import NumpyTower, acting_tower
from distrl.networks.forward import TowerShape
from distrl.networks.settings import NetworkSettings
from distrl.networks.torch_acting import CpuTower, DeviceTowers, padded_rows
from distrl.networks.tower import Tower, frozen_tower

COLUMNS = {
    "obs": Column((3,)),
    "obs/eye": Column((36, 36, 3), "uint8", kind="image"),
    "state/action": Column((2,)),
}
INPUTS, NAMES = Inputs(COLUMNS, COLUMNS), ("policy", "critic")
NETWORKS = [
    NetworkSettings(),
    NetworkSettings(memory=4),
    NetworkSettings(encoder="nature_cnn", activation="relu"),
    NetworkSettings(encoder="toy_networks:Listener"),
]


def trained(settings, seed):
    """A policy of 2 outputs and a critic of 1, and their weights."""
    torch.manual_seed(seed)
    towers = [Tower(INPUTS, outputs, settings, 1.0).requires_grad_(False) for outputs in (2, 1)]
    named = (pair for tower, name in zip(towers, NAMES, strict=True) for pair in tower.named_parameters(name))
    return towers, {name: tensor.numpy() for name, tensor in named}


def batch(settings, rows):
    rng = np.random.default_rng(rows)
    inputs = {name: rng.uniform(0, 3, (rows, *one.shape)).astype(one.dtype) for name, one in COLUMNS.items()}
    return inputs, rng.normal(size=(rows, 16)).astype(np.float32) if settings.memory else None


def plain(towers, inputs, state):
    tensors = {name: torch.tensor(array) for name, array in inputs.items()}
    states = [None, None] if state is None else torch.tensor(state).chunk(2, 1)
    outputs, after = zip(*map(Tower.step, towers, [tensors] * 2, states), strict=True)
    return torch.cat(outputs + after if state is not None else outputs, 1).numpy()


def joined(result):
    return np.hstack([part for part in result if part is not None])


def acting(settings, **keys):
    return acting_tower(replace(Task(INPUTS, None, settings, {}, 1), **keys), 2, TowerShape(INPUTS, 1))


@pytest.mark.parametrize("settings", NETWORKS)
@pytest.mark.parametrize("form", ["host", "padded", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_form_computes_what_the_learners_towers_do_also_with_calls_under_way(settings, form):
    if form == "padded":  # a GPU's code, on the CPU
        frozen = [frozen_tower(INPUTS, outputs, settings) for outputs in (2, 1)]
        network = DeviceTowers(frozen, torch.device("cpu"), "traced")
    else:
        network = acting(settings, acting_device="cuda" if form == "cuda" else "cpu")
    for seed in range(2):
        towers, weights = trained(settings, seed)
        network.load(weights, *NAMES)
        batches = [batch(settings, rows) for rows in (7, 5, 1, 9, 3)]
        for given, wait in [(given, network.start(*given)) for given in batches]:
            tolerance = 5e-3 if form == "cuda" else 1e-5  # cuDNN convolves in TF32
            np.testing.assert_allclose(joined(wait()), plain(towers, *given), atol=tolerance)
    if not settings.memory:
        alone = network.without_critic()(*batches[0])[0]
        np.testing.assert_allclose(alone, plain(towers, *batches[0])[:, :2], atol=tolerance)


@pytest.mark.parametrize("settings", NETWORKS)
def test_on_a_device_a_call_is_one_upload_of_bytes_and_one_read_back_and_loading_one_upload(settings):
    network, (_, weights) = acting(settings, acting_device="meta"), trained(settings, 0)
    inputs, state = batch(settings, 16)
    with Traffic() as traffic:
        network.load(weights, *NAMES)
        assert (len(traffic.uploads), traffic.read_backs) == (1, [])
        traffic.clear()
        result = network(inputs, state)
    assert traffic.read_backs == [joined(result).nbytes]
    assert traffic.uploads == [pytest.approx(inputs["obs/eye"].nbytes, rel=0.03)]


def test_batches_of_any_size_need_few_graphs_and_little_padding():
    padded = {rows: padded_rows(rows) for rows in range(1, 4097)}
    assert all(rows <= size <= max(1.25 * rows, rows + 7) for rows, size in padded.items())
    assert len(set(padded.values())) == 32


def test_an_actor_convolves_in_the_runs_precision_and_a_loaded_policy_in_float32():
    settings = NETWORKS[2]
    (towers, weights), given = trained(settings, 0), batch(settings, 4)
    network = acting(settings, acting_precision="bfloat16")
    network.load(weights, *NAMES)
    error = np.abs(network(*given)[0] - plain(towers, *given)).max()
    assert error < 0.02
    assert (error > 1e-6) == (convolution_dtype("auto", torch.device("cpu")) == torch.bfloat16)
    run = resolve("env=lessons:Stripes", "precision=bfloat16")
    actors, loaded = (AgentSpec(*run, 1, device).algorithm._task for device in ("cpu", None))
    assert (actors.acting_precision, loaded.acting_precision) == ("bfloat16", "float32")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("env=CartPole-v1 actor_device=auto", "cpu"),
        ("env=CartPole-v1 actor_device=auto network.hidden=[512,512] envs_per_actor=128", "chosen"),
        ("env=lessons:Stripes actor_device=auto", "chosen"),
        ("env=lessons:Stripes actor_device=auto deterministic=true", "cpu"),
        ("env=CartPole-v1 actor_device=cuda", "chosen"),
    ],
)
def test_auto_looks_for_a_gpu_only_where_it_is_quicker(keys, expected, monkeypatch):
    run = resolve(*keys.split())
    monkeypatch.setattr("distrl.compute.device.choose_device", lambda *_: "chosen")
    assert acting_device(*run) == expected


@pytest.mark.parametrize(
    "keys",
    [
        "env=CartPole-v1 network.memory=4",
        "env=Pendulum-v1 algorithm=sac",
        "env=CartPole-v1 algorithm=alphazero",
        "env=CartPole-v1 algorithm=examples.a2c:A2C",
    ],
)
def test_every_algorithm_acts_on_the_device_that_it_is_given(keys):
    config, spaces = resolve(*keys.split())
    agent = AgentSpec(config, spaces, 8, "meta")
    weights = TrainState(config, spaces, Hardware("cpu", "eager"), None).parameters.weights.named()
    policy = agent.algorithm.acting(np.random.default_rng(0))
    inputs = {name: np.zeros((8, *one.shape), one.dtype) for name, one in agent.views.inputs.acting.items()}
    with Traffic() as traffic:
        policy.load(weights)
        assert len(policy.explore(inputs)["action"]) == 8
    assert (len(traffic.uploads), len(traffic.read_backs)) == (2, 1)


@pytest.mark.parametrize("memory", [0, 3])
@pytest.mark.parametrize("hidden", [(), (8, 4, 6)])
@pytest.mark.parametrize("activation", ["tanh", "relu", "swish", "elu"])
def test_the_network_in_numpy_equals_the_one_in_torch(hidden, activation, memory):
    settings = NetworkSettings(hidden=hidden, activation=activation, memory=memory)
    columns = {
        "obs": Column((2, 3)),
        "eye": Column((2, 2, 1), "uint8", kind="image"),
        "state/action": Column((2,)),
    }
    inputs, rng = Inputs(columns, columns), np.random.default_rng(0)
    named = Tower(inputs, 2, settings, 1.0).named_parameters()
    weights = {f"net.{name}": rng.normal(0, 0.5, value.shape).astype(np.float32) for name, value in named}
    given = {name: rng.integers(3, size=(7, *one.shape)).astype(one.dtype) for name, one in columns.items()}
    state, results = rng.normal(size=(7, 6)).astype(np.float32) if memory else None, []
    for stream in (NumpyTower(inputs, 2, settings), CpuTower(frozen_tower(inputs, 2, settings))):
        stream.load(weights, "net")
        results.append(np.hstack([part for part in stream(given, state) if part is not None]))
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-5)
