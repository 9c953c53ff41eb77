"""A model of the behaviour policy, to tell which actions the logs support where there are no ratios."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.specs import Array
from distrl.ope.models.ensemble import BATCH, LEARNING_RATE, Ensemble, hidden_sizes
from distrl.ope.models.features import ActionFeatures, Features
from distrl.ope.target import Target

_ROUNDS, _UPDATES_PER_ROUND = 60, 16
_MOST_EPOCHS = 100
_JUDGED_STEPS = 10_000
_LEAST_LOG_STD = -4.0  # in deviations of all logged actions
_USUAL_SHARE = 0.999
_RAREST, _RAREST_OF_EVEN = 1 / 200, 0.2  # the network cannot tell a rarer choice from one that is never made


def unsupported_shares(
    target: Target, features: Features, largest_ratio: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Of all the target's actions, and of its first ones.

    The logs lack a choice where the target is over `largest_ratio` times as likely to make it.
    They lack continuous values that lie further from the model's mean than nearly all logged ones do.
    """
    encode, steps = ActionFeatures(target.values, target.taken), target.episodes.steps
    branches = encode.branches
    choices, values = sum(branches), encode.size - sum(branches)

    def surprise(outputs: Tensor, action: Tensor) -> Tensor:
        *logits, mean, log_std = outputs.split([*branches, values, values], 2)
        *chosen, taken = action.split([*branches, values], 2)
        log_std = log_std.clamp(min=_LEAST_LOG_STD)
        terms = [-one.log_softmax(2) * hot for one, hot in zip(logits, chosen, strict=True)]
        terms += [((taken - mean) * (-log_std).exp()).square() / 2 + log_std] if values else []
        return torch.cat(terms, 2).sum(2)

    model = Ensemble(1, (features.size, *hidden_sizes(features), choices + 2 * values), surprise, rng)
    rounds = min(_ROUNDS, _MOST_EPOCHS * steps // (BATCH * _UPDATES_PER_ROUND) + 2)
    for index in range(rounds):
        rows = rng.integers(steps, size=(1, BATCH * _UPDATES_PER_ROUND))
        batch = np.concatenate(features(rows), -1), encode(target.taken[rows])
        model.train(batch, BATCH, LEARNING_RATE * (1 - index / rounds))
    judged = [rng.permutation(one)[:_JUDGED_STEPS] for one in (steps, target.episodes.starts)]
    bound = min(largest_ratio, max(1 / _RAREST, max(branches, default=0) / _RAREST_OF_EVEN))
    shares = _unsupported(target, features, encode, model, np.concatenate(judged), bound)
    return float(shares[: len(judged[0])].mean()), float(shares[len(judged[0]) :].mean())


def _unsupported(
    target: Target,
    features: Features,
    encode: ActionFeatures,
    model: Ensemble,
    rows: Array,
    largest_ratio: float,
) -> Array:
    """[row] the share of the target's actions there."""
    branches = encode.branches
    choices, values = sum(branches), encode.size - sum(branches)
    outputs = model(np.concatenate(features(rows[None]), -1))[0].astype(float)
    *logits, mean, log_std = np.hsplit(outputs, np.cumsum([*branches, values]))
    likely = [np.exp(one - np.logaddexp.reduce(one, axis=1, keepdims=True)) for one in logits]
    if target.shares is not None:
        shares = target.shares[rows]
        return np.asarray((shares * (shares > largest_ratio * likely[0])).sum(1))
    assert target.draws is not None
    drawn, taken = encode(target.draws[rows]), encode(target.taken[rows])[:, None]
    is_rare = np.zeros(drawn.shape[:2], bool)
    if branches:
        is_rare |= (drawn[..., :choices] * (largest_ratio * np.hstack(likely) < 1)[:, None]).any(2)
    if values:
        spread = np.exp(np.maximum(log_std, _LEAST_LOG_STD))
        far, usual = (_distance(one[..., choices:], mean, spread) for one in (drawn, taken))
        is_rare |= far > max(np.quantile(usual, _USUAL_SHARE), np.sqrt(values) + 2)
    return np.asarray(is_rare.mean(1))


def _distance(values: Array, mean: Array, spread: Array) -> Array:
    """[row, draw, value] -> [row, draw], in deviations"""
    distance: Array = np.linalg.norm((values - mean[:, None]) / spread[:, None], axis=2)
    return distance
