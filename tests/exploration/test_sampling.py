import numpy as np
import pytest
import torch
from torch import distributions

from distrl.core.spaces import ActionLayout
from distrl.exploration.sampling import ActionSampler, sample_tempered
from distrl.networks.distributions import ActionDistribution


def layout(branches, continuous):
    return ActionLayout(branches, (-1.0,) * continuous, (1.0,) * continuous)


def test_categorical_draws_follow_the_softmax_over_the_legal_actions():
    probabilities, mask = np.array([0.1, 0.6, 5, 0.3]), np.array([True, True, False, True])
    logits = np.tile(np.log(probabilities) + 500, (40_000, 1)).astype(np.float32)
    action, log_prob = ActionSampler(layout((4,), 0))(logits, mask[None], np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(action) / len(action), probabilities * mask, rtol=0.05)
    np.testing.assert_allclose(log_prob, np.log(probabilities)[action], atol=1e-3)
    assert ActionSampler(layout((4,), 0))(logits[:1], mask[None], None)[0] == 1


def test_noise_drawn_ahead_is_used_once_and_with_the_spread_of_the_moment():
    sample, sizes = ActionSampler(layout((), 3)), np.random.default_rng(0)
    for seed in (1, 2):
        ours, plain = (np.random.default_rng(seed) for _ in range(2))
        for rows in sizes.integers(1, 900, 20):
            log_std, mean = sizes.normal(size=3), sizes.normal(size=(rows, 3))
            sample.set_log_std(log_std)
            action, log_prob = sample(mean, None, ours)
            np.testing.assert_allclose(
                action, mean + np.exp(log_std) * plain.standard_normal((rows, 3), "f4")
            )
            normal = distributions.Normal(torch.tensor(mean), torch.tensor(log_std).exp())
            np.testing.assert_allclose(log_prob, normal.log_prob(torch.tensor(action)).sum(1), atol=1e-5)


def test_gaussian_draws_have_the_stated_mean_and_spread():
    mean, std, sample = np.float32([1, -2]), np.float32([0.5, 3]), ActionSampler(layout((), 2))
    sample.set_log_std(np.log(std))
    action, _ = sample(np.tile(mean, (40_000, 1)), None, np.random.default_rng(0))
    np.testing.assert_allclose([action.mean(0), action.std(0)], [mean, std], rtol=0.02)


@pytest.mark.parametrize(("branches", "continuous"), [((4,), 0), ((), 2), ((3, 3, 1, 2, 3), 0), ((2, 5), 3)])
def test_actor_and_learner_give_the_probabilities_of_torchs_distributions(branches, continuous):
    rng, actions, choices = np.random.default_rng(0), layout(branches, continuous), sum(branches)
    output, mask = rng.normal(0, 3, (50, actions.size)).astype(np.float32), rng.random((50, choices)) < 0.4
    mask[:, np.cumsum(branches, dtype=int) - 1] = True
    sample, learner = ActionSampler(actions), ActionDistribution(actions, 0.7)
    sample.set_log_std(np.log(np.full(continuous, 0.7, np.float32)))
    action, actors_log_prob = sample(output, mask, rng)
    given, flat = torch.tensor(output, requires_grad=True), torch.tensor(action).reshape(50, -1)
    logits = (
        given[:, :choices].masked_fill(~torch.tensor(mask), -torch.inf).split(branches, 1) if branches else []
    )
    parts = [distributions.Categorical(logits=one) for one in logits]
    parts += [distributions.Normal(mean, 0.7) for mean in given[:, choices:].T]
    log_prob, entropy = learner(given, torch.tensor(action), torch.tensor(mask))
    torch.testing.assert_close(
        log_prob, sum(part.log_prob(one) for part, one in zip(parts, flat.T, strict=True))
    )
    torch.testing.assert_close(entropy.expand(50), sum(part.entropy() for part in parts))
    np.testing.assert_allclose(actors_log_prob, log_prob.detach(), atol=1e-5)
    (log_prob + entropy).sum().backward()
    assert given.grad.isfinite().all()
    assert not given.grad[:, :choices][~mask].any()


@pytest.mark.parametrize(
    ("temperature", "shares"), [(1, [0.25, 0, 0.75]), (0.5, [0.1, 0, 0.9]), (0, [0, 0, 1])]
)
def test_a_temperature_is_the_inverse_power_of_the_visits(temperature, shares):
    drawn = sample_tempered(np.tile([0.25, 0, 0.75], (20_000, 1)), temperature, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(drawn) / 20_000, shares, atol=0.01)
