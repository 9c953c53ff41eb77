import numpy as np
import pytest
import torch
from torch import distributions

from distrl.core.action_values import ActionValues
from distrl.core.spaces import BoxActions
from distrl.exploration.distributions import Choices, Continuous, JointChoices, log_tail


def test_the_normal_tail_matches_torch_far_out():
    z = np.array([-40, -3, 0, 2, 29.9, 30.1, 500.0])
    np.testing.assert_allclose(log_tail(z), torch.special.log_ndtr(torch.tensor(-z)), rtol=1e-5, atol=1e-12)


def test_densities_match_torch():
    rng = np.random.default_rng(0)
    mean, std, action = rng.normal(size=(50, 3)), rng.uniform(0.2, 2, (50, 3)), rng.uniform(-1, 1, (50, 3))
    normal = distributions.Normal(torch.tensor(mean), torch.tensor(std))
    squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    for form, peer in (("normal", normal), ("tanh", squashed)):
        found = Continuous(mean, std, form, mean).log_prob(action, np.zeros((50, 3)))
        np.testing.assert_allclose(found, peer.log_prob(torch.tensor(action)).sum(1))


@pytest.mark.parametrize("form", ["normal", "tanh", "uniform"])
def test_in_the_environments_units_the_density_and_the_bounds_share_the_draws_as_they_fall(form):
    values = ActionValues(BoxActions(shape=(1,), dtype="float32", low=(2.0,), high=(12.0,)), rescales=True)

    def at(rows):
        return Continuous(np.full((rows, 1), 0.4), 0.8, form, None)

    edges = np.linspace(2, 12, 2001)
    points = np.array([2, *(edges[1:] + edges[:-1]) / 2, 12])[:, None]
    chances = np.exp(values.log_prob(at(2002), points)) * [1, *np.diff(edges), 1]
    drawn = values.clipped(values.from_policy(at(100_000).draw(np.random.default_rng(0))))
    found = [chances[0], chances[1:1001].sum(), chances[-1], chances.sum()]
    seen = [np.mean(drawn == 2), np.mean((drawn > 2) & (drawn < 7)), np.mean(drawn == 12), 1]
    assert found == pytest.approx(seen, abs=0.005)


@pytest.mark.parametrize(("kind", "size"), [(Choices, 5), (JointChoices, 6)])
def test_choices_are_drawn_as_often_as_their_probabilities_say_and_never_when_masked(kind, size):
    rng, rows = np.random.default_rng(0), 50_000
    logits, mask = np.tile(rng.normal(size=size), (rows, 1)), np.tile(np.arange(size) != 3, (rows, 1))
    distribution = kind(logits, mask, (2, 3))
    drawn = distribution.draw(rng)
    actions, first, counts = np.unique(drawn, axis=0, return_index=True, return_counts=True)
    chances = np.exp(distribution.log_prob(drawn, None))[first]
    assert len(actions) == (4 if kind is Choices else 5)
    assert counts / rows == pytest.approx(chances, abs=0.01)
    assert distribution.best()[0].tolist() == actions[chances.argmax()].tolist()
