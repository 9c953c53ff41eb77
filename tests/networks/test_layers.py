import pytest
import torch
from torch import nn

from distrl.networks.layers import LSTM, TanhBySigmoid, initialized
from distrl.networks.settings import NetworkSettings


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_tanh_by_sigmoid_has_tanhs_values_and_gradients():
    extremes = torch.tensor([0, 1e-20, 3e38, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-20, 20, 100_001), extremes]).requires_grad_()
    exact = x.detach().double().tanh()
    y = TanhBySigmoid.apply(x)
    y.backward(torch.full_like(y, 0.5))
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=2e-7, equal_nan=True)
    torch.testing.assert_close(x.grad.double(), 0.5 * (1 - exact**2), rtol=0, atol=2e-7, equal_nan=True)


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


def test_the_initializers_give_the_scale_that_they_promise():
    weight = initialized(nn.Linear(50, 20), "orthogonal", 2.0).weight.detach()
    torch.testing.assert_close(weight @ weight.T, 4 * torch.eye(20), atol=1e-5, rtol=0)
    weight = initialized(nn.Conv2d(25, 400, 2), "variance_scaling", 2.0).weight.detach()
    assert weight.var() == pytest.approx(4 / 100, rel=0.03)
