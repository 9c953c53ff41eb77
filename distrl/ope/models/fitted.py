"""Fitted Q evaluation (Le et al. 2019) with networks, towards Retrace's targets (Munos et al. 2016).

A target of one step carries a reward back one step in each round, so a discount of 0.99 would need several
hundred exact fits. Retrace follows the logged episode for as long as the target policy agrees with it. The
fixed point is the same.
"""

from collections.abc import Sequence

import numpy as np

from distrl.core.specs import Array
from distrl.ope.models.ensemble import BATCH, LEARNING_RATE
from distrl.ope.models.features import Features
from distrl.ope.models.problem import Problem, Scores, scanned
from distrl.ope.models.q_networks import QNetworks

WINDOW = 32  # steps in a row that a target may follow
UPDATES_PER_ROUND = 8

_FEWEST_ROUNDS, _MOST_ROUNDS = 15, 100  # in a stage
_FEWEST_STAGES, _MOST_STAGES = 3, 9  # at the full learning rate
_COOLING_STAGES = 3
_LOOKS = 5  # at the estimate, in a stage
_WATCHED_STARTS = 500
_SETTLED, _AGREED = 0.03, 0.15  # as shares of the value's scale
_BANDWIDTH = 0.5  # in deviations of the logged actions


class FittedQ:
    """A round draws windows of steps, works out their targets, and makes one pass over them."""

    def __init__(
        self, problem: Problem, features: Features, hidden: Sequence[int] = (), batch: int = BATCH
    ) -> None:
        self._problem, self._batch, episodes = problem, batch, problem.episodes
        self.networks = QNetworks(problem, features, hidden)
        self.traces = self._traces()
        self._firsts = [np.flatnonzero(episodes.time[steps] == 0) for steps in problem.training_steps]
        self._discounts = problem.gamma * ~episodes.is_last
        # The error of a step that was cut is unknown, so one that ends its episode counts less in proportion.
        cuts = problem.truncations
        self._counted = np.where(episodes.is_last, cuts.kept * ~cuts.is_early, 1.0)
        rewards, ahead = episodes.reward, problem.steps_ahead
        self._least, self._most = (
            bound * ahead if bound else 0.0 for bound in (min(rewards.min(), 0), max(rewards.max(), 0))
        )
        self._rounds = 0

    def warm_up(self) -> None:
        """A round towards the behaviour policy's returns, which are a better start than a constant."""
        rows = self._windows()[..., :-1]
        self._fit(rows, self._problem.returns[rows], LEARNING_RATE)

    def round(self, learning_rate: float) -> None:
        windows, self._rounds = self._windows(), self._rounds + 1
        rows, later = windows[..., :-1], windows[..., 1:]
        draws = self._problem.target.draws
        draw = 0 if draws is None else self._rounds % draws.shape[1]
        flat = self.networks.values(windows.reshape(len(windows), -1), slice(draw, draw + 1))
        q, v = (one.reshape(windows.shape) for one in flat)
        discounts = self._discounts[rows]
        errors = self._counted[rows] * (
            self._problem.episodes.reward[rows]
            + discounts * v[..., 1:].clip(self._least, self._most)
            - q[..., :-1]
        )
        self._fit(rows, q[..., :-1] + scanned(errors, discounts * self.traces[later]), learning_rate)

    def _fit(self, rows: Array, labels: Array, learning_rate: float) -> None:
        rows, labels = (one.reshape(len(one), -1) for one in (rows, labels))
        self.networks.fit(rows, labels, self._batch, learning_rate)

    def _windows(self) -> Array:
        """[fold, window, WINDOW + 1]. The estimate is read at first steps, so one in eight starts at one."""
        rng, count = self._problem.rng, self._batch * UPDATES_PER_ROUND // WINDOW
        windows = []
        for steps, firsts in zip(self._problem.training_steps, self._firsts, strict=True):
            starts = rng.integers(len(steps), size=count)
            starts[: count // 8] = firsts[rng.integers(len(firsts), size=count // 8)]
            windows.append(steps[(starts[:, None] + np.arange(WINDOW + 1)) % len(steps)])
        return np.stack(windows).astype(np.int64)

    def _traces(self) -> Array:
        """[step] how far a target follows the logged action: by its ratio, or else by how near it is."""
        target, networks = self._problem.target, self.networks
        if target.log_ratio is not None:
            traces: Array = np.exp(np.minimum(target.log_ratio, 0))
        elif target.shares is not None:
            traces = target.shares[np.arange(len(target.chosen)), target.chosen]
        else:
            distances = [np.square(one - networks.taken).mean(1) for one in networks.draws.swapaxes(0, 1)]
            traces = np.exp(np.array(distances) / (-2 * _BANDWIDTH**2)).mean(0)
        return traces


def fitted_q(problem: Problem, features: Features) -> Scores:
    """Stages of rounds until the estimate stops drifting, then some in which the learning rate falls to 0."""
    fit, episodes = FittedQ(problem, features), problem.episodes
    horizon = min(problem.steps_ahead, episodes.lengths.max())
    rounds = int(
        np.clip(max(horizon, episodes.steps / (BATCH * UPDATES_PER_ROUND)), _FEWEST_ROUNDS, _MOST_ROUNDS)
    )
    # A stage that reaches only part of the horizon shows only that part of the drift that is still to come.
    reach = rounds / max(1 - fit.traces.mean(), 2 / WINDOW)
    tolerance, levels = _SETTLED * min(reach / horizon, 1), list[float]()

    def stage(rates: Array, stages: int) -> None:
        looks = []
        for index, share in enumerate(np.array_split(rates, _LOOKS), 1):
            for rate in share:
                fit.round(rate)
            looks.append(fit.networks.first_values(_WATCHED_STARTS).mean())
            problem.advance((len(levels) + index / _LOOKS) / stages)
        levels.append(float(np.mean(looks)))

    def scale() -> float:
        return max(abs(levels[-1]), fit.networks.scale)

    for _ in range(rounds // 5):
        fit.warm_up()
    has_settled = False
    while not has_settled and len(levels) < _MOST_STAGES:
        stage(np.full(rounds, LEARNING_RATE), max(len(levels) + 1, _FEWEST_STAGES) + _COOLING_STAGES)
        if len(levels) >= _FEWEST_STAGES:
            before, last = np.diff(levels[-3:])
            has_settled = bool(abs(last) <= tolerance * scale() * (2 if before * last < 0 else 1))
    settled_at, stages = levels[-1], len(levels) + _COOLING_STAGES
    for rates in np.split(
        np.linspace(LEARNING_RATE, 0, rounds * _COOLING_STAGES, endpoint=False), _COOLING_STAGES
    ):
        stage(rates, stages)
    unrest = max(abs(levels[-1] - settled_at), fit.networks.first_values(_WATCHED_STARTS).std())
    return fit.networks.scores(bool(has_settled and unrest <= _AGREED * scale()), "fitted Q evaluation")
