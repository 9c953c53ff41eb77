"""A Q network for each fold."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from distrl.core.specs import Array
from distrl.ope.models.ensemble import Ensemble, hidden_sizes
from distrl.ope.models.features import ActionFeatures, Features
from distrl.ope.models.problem import Problem, Scores, discounted_steps

_VALUES_AT_ONCE = 1 << 18
_MOST_STARTS = 5000


def _error_of_choice(outputs: Tensor, label: Tensor, head: Tensor) -> Tensor:
    return (outputs[..., 0] + outputs.gather(2, head[..., None])[..., 0] - label).square()


def _error_of_only(outputs: Tensor, label: Tensor) -> Tensor:
    return (outputs[..., 0] - label).square()


class QNetworks:
    """Rows are steps, [fold, row].

    One choice has an output of its own, on top of one that all share, so that an action which the logs
    lack is worth about as much as the others. Any other action is an input. Under a time limit, so is the
    share of the discounted horizon that is left.
    """

    def __init__(self, problem: Problem, features: Features, hidden: Sequence[int] = ()) -> None:
        hidden = hidden or hidden_sizes(features)
        self._problem, self._features, target = problem, features, problem.target
        self._time_left: Array | None = None
        if problem.limit:
            left = (
                discounted_steps(problem.gamma, problem.limit - problem.episodes.time) / problem.steps_ahead
            )
            self._time_left = (2 * left - 1).astype(np.float32)[:, None]
        inputs = features.size + bool(problem.limit)
        loss: Callable[..., Tensor]
        if target.shares is None:
            assert target.draws is not None
            encoded = ActionFeatures(target.values, target.taken)
            self.taken, self.draws = encoded(target.taken), encoded(target.draws)
            sizes, loss = (inputs + encoded.size, *hidden, 1), _error_of_only
        else:
            sizes, loss = (inputs, *hidden, 1 + target.shares.shape[1]), _error_of_choice
        self._networks = Ensemble(problem.folds, sizes, loss, problem.rng)
        self._rows_at_once = max(_VALUES_AT_ONCE // max(sizes), 1)
        self._centre = float(problem.returns.mean())
        rewards = problem.episodes.reward
        self.scale = float(problem.returns.std() or np.abs(rewards).max() or 1)

    def values(
        self, rows: Array, draws: slice = slice(None), folds: slice = slice(None)
    ) -> tuple[Array, Array]:
        """Q of the logged action, and its mean over the target's actions."""
        shares, state = self._problem.target.shares, self._state(rows)
        if shares is None:
            actions = [self.taken[rows], *np.moveaxis(self.draws[:, draws][rows], 2, 0)]
            q, *drawn = (self._networks(np.concatenate([*state, one], -1), folds)[..., 0] for one in actions)
            v = np.mean(drawn, 0)
        else:
            outputs = self._networks(np.concatenate(state, -1), folds)
            each = outputs[..., :1] + outputs[..., 1:]
            q = np.take_along_axis(each, self._problem.target.chosen[rows][..., None], -1)[..., 0]
            v = np.einsum("frc,frc->fr", each, shares[rows])
        return q.astype(float) * self.scale + self._centre, v.astype(float) * self.scale + self._centre

    def fit(self, rows: Array, labels: Array, batch: int, learning_rate: float) -> None:
        """One pass of least squares towards `labels` for the logged actions."""
        target, state = self._problem.target, self._state(rows)
        scaled = ((labels - self._centre) / self.scale).astype(np.float32)
        if target.shares is None:
            arrays = [np.concatenate([*state, self.taken[rows]], -1), scaled]
        else:
            arrays = [np.concatenate(state, -1), scaled, target.chosen[rows] + 1]
        self._networks.train(arrays, batch, learning_rate)

    def _of_fold(self, fold: int, rows: Array) -> tuple[Array, Array]:
        """`values` by one network, of any number of rows [row]."""
        pieces = np.array_split(rows, len(rows) // self._rows_at_once + 1)
        q, v = np.concatenate([self.values(one[None], folds=slice(fold, fold + 1)) for one in pieces], -1)
        return q[0], v[0]

    def scores(self, has_converged: bool, kind: str) -> Scores:
        q, v = np.empty((2, self._problem.episodes.steps))
        for fold in range(self._problem.folds):
            (rows,) = (self._problem.step_fold == fold).nonzero()
            q[rows], v[rows] = self._of_fold(fold, rows)
        return Scores(q, v, self.first_values(_MOST_STARTS), has_converged, kind)

    def first_values(self, most: int) -> Array:
        """[fold] each network's mean value of the first steps, of at most about `most` episodes."""
        starts = self._problem.episodes.starts[:: self._problem.episodes.count // most + 1]
        return np.array([self._of_fold(fold, starts)[1].mean() for fold in range(self._problem.folds)])

    def _state(self, rows: Array) -> list[Array]:
        return self._features(rows) + ([] if self._time_left is None else [self._time_left[rows]])
