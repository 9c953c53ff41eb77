"""Behaviour cloning, to tell which of the target's actions the logs support when there are no ratios."""

import numpy as np
import torch
from torch import Tensor

from distrl.core.specs import Array
from distrl.ope.features import ActionFeatures
from distrl.ope.models.networks import BATCH_SIZE, LEARNING_RATE, Ensemble, hidden_sizes, one_thread
from distrl.ope.problem import Problem

_ITERATIONS, _ROWS_PER_ITERATION = 60, 16 * BATCH_SIZE
_MAX_EPOCHS = 100
_TESTED_STEPS = 10_000
_MIN_LOG_STD = -4.0  # in standard deviations of all logged actions
_USUAL_QUANTILE = 0.999
# The network cannot tell a rarer choice from one that is never made. The second is relative to uniform.
_MIN_PROB, _MIN_RELATIVE_PROB = 1 / 200, 0.2


def unsupported_shares(problem: Problem, max_ratio: float) -> tuple[float, float]:
    """Returns the unsupported share of all the target's actions, and of its first ones.

    A discrete choice is unsupported if the target is over `max_ratio` times as likely to make it. Continuous
    values are, if they lie further from the model's mean than nearly all logged ones do.
    """
    episodes = problem.episodes
    with one_thread():
        model = _BehaviorModel(problem)
        steps, starts = (
            problem.rng.permutation(x)[:_TESTED_STEPS] for x in (episodes.steps, episodes.starts)
        )
        shares = model.unsupported(np.concatenate([steps, starts]), max_ratio)
    return float(shares[: len(steps)].mean()), float(shares[len(steps) :].mean())


class _BehaviorModel:
    """A softmax for each discrete choice and a diagonal Gaussian for the rest, fitted on construction."""

    def __init__(self, problem: Problem) -> None:
        target, features, steps = problem.target, problem.features, problem.episodes.steps
        self._target, self._features = target, features
        self._encode = encode = ActionFeatures(target.action_values, target.taken)
        self._branches, self._continuous = encode.branches, encode.size - sum(encode.branches)
        sizes = features.size, *hidden_sizes(features), encode.size + self._continuous
        self._network = Ensemble(1, sizes, self._negative_log_prob, problem.rng)
        iterations = min(_ITERATIONS, _MAX_EPOCHS * steps // _ROWS_PER_ITERATION + 2)
        for index in range(iterations):
            rows = problem.rng.integers(steps, size=(1, _ROWS_PER_ITERATION))
            batch = np.concatenate(features(rows), -1), encode(target.taken[rows])
            self._network.train(batch, BATCH_SIZE, LEARNING_RATE * (1 - index / iterations))

    def _negative_log_prob(self, outputs: Tensor, action: Tensor) -> Tensor:
        *logits, mean, log_std = outputs.split([*self._branches, self._continuous, self._continuous], 2)
        *one_hots, taken = action.split([*self._branches, self._continuous], 2)
        log_std = log_std.clamp(min=_MIN_LOG_STD)
        terms = [-branch.log_softmax(2) * one_hot for branch, one_hot in zip(logits, one_hots, strict=True)]
        if self._continuous:
            terms.append(((taken - mean) * (-log_std).exp()).square() / 2 + log_std)
        return torch.cat(terms, 2).sum(2)

    def unsupported(self, rows: Array, max_ratio: float) -> Array:
        """[row] the unsupported share of the target's actions at those steps."""
        target, branches, choices = self._target, self._branches, sum(self._branches)
        max_ratio = min(max_ratio, max(1 / _MIN_PROB, max(branches, default=0) / _MIN_RELATIVE_PROB))
        outputs = self._network(np.concatenate(self._features(rows[None]), -1))[0].astype(float)
        *logits, mean, log_std = np.hsplit(outputs, np.cumsum([*branches, self._continuous]))
        behavior = [np.exp(branch - np.logaddexp.reduce(branch, axis=1, keepdims=True)) for branch in logits]
        if target.probs is not None:
            probs = target.probs[rows]
            return np.asarray((probs * (probs > max_ratio * behavior[0])).sum(1))
        assert target.draws is not None
        drawn, taken = self._encode(target.draws[rows]), self._encode(target.taken[rows])[:, None]
        is_rare = np.zeros(drawn.shape[:2], bool)
        if branches:
            is_rare |= (drawn[..., :choices] * (max_ratio * np.hstack(behavior) < 1)[:, None]).any(2)
        if self._continuous:
            mean, std = mean[:, None], np.exp(np.maximum(log_std, _MIN_LOG_STD))[:, None]
            far, usual = (np.linalg.norm((x[..., choices:] - mean) / std, axis=2) for x in (drawn, taken))
            is_rare |= far > max(np.quantile(usual, _USUAL_QUANTILE), np.sqrt(self._continuous) + 2)
        return np.asarray(is_rare.mean(1))
