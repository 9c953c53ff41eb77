import copy

import pytest
import torch
from torch import nn

from distrl.compute.optimizer import EPSILON, AdamState, Trainer, fused_adam_step
from distrl.compute.step import CompiledStep


def regression(mode, device="cpu", width=12):
    """A model and loss that have nothing to do with PPO, with a buffer and a parameter that is not used."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 2))
    model.unused = nn.Parameter(torch.ones(2))
    model.register_buffer("scale", torch.tensor([1.0, 3.0]))
    model.to(device)
    plain = copy.deepcopy(model)

    def loss(x):
        value = error(model, x)
        return value, value[None]

    return Trainer(model, loss, (), 0.5, mode), plain


def error(model, x):
    return (model(x) * model.scale - x[:, :2].sin()).square().mean()


def assert_follows_torch(trainer, plain, device="cpu"):
    adam = torch.optim.Adam(plain.parameters(), eps=1e-5)
    for index in range(12):
        x, rate = torch.randn(16, 3, device=device), 0.01 / (1 + index)
        adam.param_groups[0]["lr"] = rate
        adam.zero_grad()
        (value := error(plain, x)).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
        trainer.learning_rate.fill_(rate)
        torch.testing.assert_close(trainer.step(x), torch.stack([value.detach(), norm]), rtol=1e-4, atol=1e-5)
    expected = nn.utils.parameters_to_vector(plain.parameters())
    torch.testing.assert_close(trainer.parameters.vector, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", ["eager", "traced", "native"])
def test_a_step_equals_torchs_own_clip_and_adam(mode, needs_compiler):
    trainer, plain = regression(mode)
    assert_follows_torch(trainer, plain)
    assert trainer.step.form == mode


def test_the_traced_form_equals_the_eager_one_bit_for_bit():
    vectors = []
    for mode in ("eager", "traced"):
        trainer, _ = regression(mode)
        trainer.learning_rate.fill_(0.01)
        for _ in range(5):
            trainer.step(torch.randn(16, 3))
        vectors.append(trainer.parameters.vector)
    assert torch.equal(*vectors)


def test_a_function_that_branches_on_values_stays_eager(caplog):
    compiled = CompiledStep(lambda total, x: total.add_(x if x > 0 else 10), [torch.zeros(())], "auto")
    assert [compiled(torch.tensor(x)).item() for x in (1.0, -1.0, 2.0)] == [1, 11, 13]
    assert "runs eagerly" in caplog.text


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout())
        self.memory = nn.LSTMCell(8, 4)

    def forward(self, x):
        hidden, _ = self.memory(self.image(x.to(torch.float32) / 255))
        masked = torch.where(hidden > 0, hidden, -1e8).log_softmax(1)[torch.arange(len(x)), 0]
        return (1 - masked.exp() + torch.randn_like(masked) * torch.tensor(0.1) * hidden[:, 1]).mean()


def test_convolutions_memory_indexing_and_noise_run_in_every_form(needs_compiler):
    vectors = []
    for mode in ("eager", "traced", "native"):
        torch.manual_seed(0)
        model = Mixed()
        trainer = Trainer(model, lambda x, model=model: (loss := model(x), loss[None]), (), 0.5, mode)
        trainer.learning_rate.fill_(0.01)
        for _ in range(4):
            trainer.step(torch.randint(256, (5, 1, 6, 6), dtype=torch.uint8))
        assert trainer.step.form == mode
        vectors.append(trainer.parameters.vector)
    assert torch.equal(*vectors[:2])
    torch.testing.assert_close(vectors[2], vectors[0])


def test_the_fused_adam_step_matches_torchs_adam():
    gradients = torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    own, theirs = torch.ones(50), torch.ones(50, requires_grad=True)
    state, optimizer = AdamState.zeros_like(own), torch.optim.Adam([theirs], 0.01, eps=EPSILON)
    for theirs.grad in gradients:
        fused_adam_step(own, theirs.grad.clone(), state, 0.01)
        optimizer.step()
    torch.testing.assert_close(own, theirs.detach())
