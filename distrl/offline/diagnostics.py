"""Whether the logs can tell a policy's value, in figures and in words."""

from typing import NamedTuple

import numpy as np

from distrl.offline.estimators import LARGEST_LOG_WEIGHT, log_weights
from distrl.offline.models.fitting import Fitting
from distrl.offline.models.problem import Problem, Scores

LARGEST_SUPPORTED_RATIO = 20.0
_TOLERATED_SHARE = 0.05
_FEWEST_EFFECTIVE_EPISODES = 50


class Diagnostics(NamedTuple):
    """A weight is that of a whole episode. There are none without ratios."""

    unsupported_share: float  # of the target's actions, in the logged states
    unsupported_error: float  # its standard error
    effective_sample_size: float | None = None
    largest_weight: float | None = None
    mean_weight: float | None = None


def diagnose(problem: Problem, fitting: Fitting) -> Diagnostics:
    episodes, log_ratio = problem.episodes, problem.target.log_ratio
    if log_ratio is None:
        return Diagnostics(fitting.unsupported_share(LARGEST_SUPPORTED_RATIO), 0.0)
    # Over logged steps, the mean of the ratios up to a bound is the target's probability of such actions.
    supported = np.exp(np.where(log_ratio <= np.log(LARGEST_SUPPORTED_RATIO), log_ratio, -np.inf))
    share, error = max(1 - supported.mean(), 0), supported.std() / np.sqrt(episodes.steps)
    logs = log_weights(episodes, log_ratio)[episodes.is_last]
    weights, effective = np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT)), 0.0
    if np.isfinite(logs.max()):
        relative = np.exp(logs - logs.max())
        effective = relative.sum() ** 2 / np.square(relative).sum()
    return Diagnostics(*map(float, (share, error, effective, weights.max(), weights.mean())))


def warnings(problem: Problem, found: Diagnostics, scores: Scores | None, weighted: list[str]) -> list[str]:
    """`weighted` names the estimators in use that rest on the weights."""
    episodes, said = problem.episodes, []
    if found.unsupported_share - 2 * found.unsupported_error > _TOLERATED_SHARE:
        said.append(
            f"The logs barely support {found.unsupported_share:.0%} of the target's actions, so no estimate "
            "can be trusted: dm guesses their value, and the others miss it. Log a policy that explores "
            "more, or one nearer to the target."
        )
    effective = found.effective_sample_size
    if (
        weighted
        and effective is not None
        and effective < min(_FEWEST_EFFECTIVE_EPISODES, 0.9 * episodes.count)
    ):
        said.append(
            f"The weights leave an effective {effective:.1f} of {episodes.count:,} episodes, so the values "
            f"and intervals of {', '.join(weighted)} are unreliable. Log more episodes, or rely on dm."
        )
    if episodes.count < _FEWEST_EFFECTIVE_EPISODES // 2:
        said.append(f"With only {episodes.count} episodes the intervals are too narrow. Log more.")
    if scores and not scores.has_converged:
        said.append(
            "The Q model has not converged, so dm may be far off. Lower --gamma, or log episodes nearer to "
            "the target's."
        )
    if early := int((episodes.is_cut & (episodes.lengths != problem.limit)).sum()):
        said.append(
            f"{early:,} episodes were truncated before the longest one's end. Both values count a truncation "
            "as the end, so they miss what would have followed."
        )
    return said
