"""Fitted Q evaluation (Le et al. 2019) with networks, towards Retrace's targets (Munos et al. 2016).

A one-step target carries a reward back one step in each iteration, so a discount of 0.99 would need several
hundred exact fits. Retrace follows the logged episode for as long as the target policy agrees with it. The
fixed point is the same.
"""

from collections.abc import Sequence

import numpy as np

from distrl.core.specs import Array
from distrl.ope.models.networks import BATCH_SIZE, LEARNING_RATE, QNetworks
from distrl.ope.problem import Problem, QValues, backward_scan

UPDATES_PER_ITERATION = 8
_WINDOW = 32  # consecutive steps that a Retrace target may follow
_MIN_ITERATIONS, _MAX_ITERATIONS = 15, 100  # in a stage
_MIN_STAGES, _MAX_STAGES = 3, 9  # at the full learning rate
_DECAY_STAGES = 3
_READINGS = 5  # of the estimate, in a stage
_MAX_DRIFT, _MAX_SPREAD = 0.03, 0.15  # as shares of the value's scale
_BANDWIDTH = 0.5  # in standard deviations of the logged actions


def fit_fqe(problem: Problem) -> QValues:
    """Trains in stages until the estimate stops drifting, and then lowers the learning rate to 0."""
    fqe, episodes = FittedQ(problem), problem.episodes
    horizon = min(problem.horizon, episodes.lengths.max())
    epoch = episodes.steps / (BATCH_SIZE * UPDATES_PER_ITERATION)
    iterations = int(np.clip(max(horizon, epoch), _MIN_ITERATIONS, _MAX_ITERATIONS))
    # A stage that reaches only part of the horizon shows only that part of the drift that is still to come.
    reach = iterations / max(1 - fqe.traces.mean(), 2 / _WINDOW)
    tolerance = _MAX_DRIFT * min(reach / horizon, 1)
    estimates: list[float] = []  # of the value, in each stage

    def run_stage(learning_rates: Array, expected_stages: int) -> None:
        readings = []
        for part in np.array_split(learning_rates, _READINGS):
            for learning_rate in part:
                fqe.iterate(learning_rate)
            readings.append(fqe.networks.start_values().mean())
            problem.progress((len(estimates) + len(readings) / _READINGS) / expected_stages)
        estimates.append(float(np.mean(readings)))

    def scale() -> float:
        return max(abs(estimates[-1]), fqe.networks.scale)

    for _ in range(iterations // 5):
        fqe.warm_up()
    has_settled = False
    while not has_settled and len(estimates) < _MAX_STAGES:
        run_stage(np.full(iterations, LEARNING_RATE), max(len(estimates) + 1, _MIN_STAGES) + _DECAY_STAGES)
        if len(estimates) >= _MIN_STAGES:
            previous, last = np.diff(estimates[-3:])
            has_settled = bool(abs(last) <= tolerance * scale() * (2 if previous * last < 0 else 1))
    before_decay, stages = estimates[-1], len(estimates) + _DECAY_STAGES
    decay = np.linspace(LEARNING_RATE, 0, iterations * _DECAY_STAGES, endpoint=False)
    for learning_rates in np.split(decay, _DECAY_STAGES):
        run_stage(learning_rates, stages)
    spread = max(abs(estimates[-1] - before_decay), fqe.networks.start_values().std())
    has_converged = bool(has_settled and spread <= _MAX_SPREAD * scale())
    return fqe.networks.cross_predict(has_converged, "fitted Q evaluation")


class FittedQ:
    """An iteration samples windows of steps, computes their Retrace targets, and makes one pass over them."""

    def __init__(self, problem: Problem, hidden: Sequence[int] = (), batch_size: int = BATCH_SIZE) -> None:
        self._problem, self._batch_size, episodes = problem, batch_size, problem.episodes
        self.networks = QNetworks(problem, hidden)
        self.traces = self._traces()
        self._starts = [np.flatnonzero(episodes.time[steps] == 0) for steps in problem.training_steps]
        self._discounts = problem.gamma * ~episodes.is_last
        # The TD error at an early truncation is unknown, so one at a real end counts less in proportion.
        truncations = problem.truncations
        self._error_weights = np.where(episodes.is_last, truncations.keep_prob * ~truncations.is_early, 1.0)
        extremes = min(episodes.reward.min(), 0), max(episodes.reward.max(), 0)
        self._min_value, self._max_value = (r * problem.horizon if r else 0.0 for r in extremes)
        self._iterations = 0

    def warm_up(self) -> None:
        """An iteration towards the behaviour policy's returns, which are a better start than a constant."""
        rows = self._sample_windows()[..., :-1]
        self._train(rows, self._problem.returns[rows], LEARNING_RATE)

    def iterate(self, learning_rate: float) -> None:
        self._iterations += 1
        windows, draws = self._sample_windows(), self._problem.target.draws
        rows, next_rows = windows[..., :-1], windows[..., 1:]
        draw = 0 if draws is None else self._iterations % draws.shape[1]
        flat = self.networks.predict(windows.reshape(len(windows), -1), slice(draw, draw + 1))
        q, v = (values.reshape(windows.shape) for values in flat)
        q, next_v = q[..., :-1], v[..., 1:].clip(self._min_value, self._max_value)
        rewards, discounts = self._problem.episodes.reward[rows], self._discounts[rows]
        td_errors = self._error_weights[rows] * (rewards + discounts * next_v - q)
        self._train(rows, q + backward_scan(td_errors, discounts * self.traces[next_rows]), learning_rate)

    def _train(self, rows: Array, labels: Array, learning_rate: float) -> None:
        rows, labels = rows.reshape(len(rows), -1), labels.reshape(len(rows), -1)
        self.networks.train(rows, labels, self._batch_size, learning_rate)

    def _sample_windows(self) -> Array:
        """[fold, window, _WINDOW + 1]. The value is read at first steps, so one in eight starts at one."""
        rng, count = self._problem.rng, self._batch_size * UPDATES_PER_ITERATION // _WINDOW
        windows = []
        for steps, episode_starts in zip(self._problem.training_steps, self._starts, strict=True):
            starts = rng.integers(len(steps), size=count)
            starts[: count // 8] = episode_starts[rng.integers(len(episode_starts), size=count // 8)]
            windows.append(steps[(starts[:, None] + np.arange(_WINDOW + 1)) % len(steps)])
        return np.stack(windows).astype(np.int64)

    def _traces(self) -> Array:
        """[step] Retrace's coefficient: min(1, ratio), or else the action's nearness to the target's."""
        target, networks = self._problem.target, self.networks
        if target.log_ratio is not None:
            traces: Array = np.exp(np.minimum(target.log_ratio, 0))
        elif target.probs is not None:
            traces = target.probs[np.arange(len(target.taken_index)), target.taken_index]
        else:
            draws = networks.drawn_features.swapaxes(0, 1)
            distances = np.array([np.square(drawn - networks.taken_features).mean(1) for drawn in draws])
            traces = np.exp(distances / (-2 * _BANDWIDTH**2)).mean(0)
        return traces
