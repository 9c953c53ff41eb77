import numpy as np
import pytest
import torch
from torch import nn

from distrl.core.specs import Column
from distrl.core.views import Inputs
from distrl.networks.convolutions import ImageEncoder
from distrl.networks.cpu_tower import CpuTower
from distrl.networks.initializers import initialized
from distrl.networks.memory import LSTM
from distrl.networks.numpy_tower import NumpyTower
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import smallest_side
from distrl.networks.tower import Tower, frozen_tower


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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


def test_the_memory_is_torchs_lstm_started_afresh_at_each_episode():
    ours, theirs = LSTM(3, NetworkSettings(memory=4)), nn.LSTM(3, 4)
    weights = {"weight_ih_l0": ours.input.weight, "weight_hh_l0": ours.recurrent.weight}
    theirs.load_state_dict(weights | {"bias_ih_l0": ours.input.bias, "bias_hh_l0": torch.zeros(16)})
    steps, state, continues = torch.randn(6, 2, 3), torch.randn(2, 8), torch.ones(6, 2)
    continues[4, 1] = 0
    expected, _ = theirs(steps, tuple(state[None].chunk(2, 2)))
    expected[4:, 1] = theirs(steps[4:, 1])[0]
    torch.testing.assert_close(
        ours(steps.flatten(0, 1), state, continues.flatten())[0], expected.flatten(0, 1)
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def published(name):
    if name == "simple":
        return [nn.Conv2d(3, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2)]
    if name == "nature_cnn":
        return [
            nn.Conv2d(3, 32, 8, 4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, 1),
        ]
    layers = []
    for inputs, width in [(3, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2)]
        for _ in range(2):
            first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
            layers.append(Residual(nn.ReLU(), first, nn.ReLU(), second))
    return layers


@pytest.mark.parametrize(("name", "least"), [("simple", 20), ("nature_cnn", 36), ("resnet", 15)])
def test_each_encoder_is_the_published_network_down_to_its_smallest_image(name, least):
    settings = NetworkSettings(encoder=name, activation="relu", encoder_width=5)
    column = Column((least, least + 23, 3), "uint8", kind="image")
    ours, plain = ImageEncoder(column, settings, torch.float32), nn.Sequential(*published(name), nn.ReLU())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ours.layers.parameters()), plain.parameters())
    images = torch.randint(256, (4, *column.shape), dtype=torch.uint8)
    features = plain(images.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(ours(images), ours.dense(features).relu())
    halved = ImageEncoder(column, settings, torch.bfloat16)
    halved.load_state_dict(ours.state_dict())
    torch.testing.assert_close(halved(images), ours(images), atol=0.05, rtol=0.05)
    assert smallest_side(name) == least
    with pytest.raises(RuntimeError):
        plain(torch.zeros(1, 3, least - 1, least))


def test_the_initializers_give_the_scale_that_they_promise():
    weight = initialized(nn.Linear(50, 20), "orthogonal", 2.0).weight.detach()
    torch.testing.assert_close(weight @ weight.T, 4 * torch.eye(20), atol=1e-5, rtol=0)
    weight = initialized(nn.Conv2d(25, 400, 2), "variance_scaling", 2.0).weight.detach()
    assert weight.var() == pytest.approx(4 / 100, rel=0.03)
