"""Whether the logs can tell a policy's value, in figures and in words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from distrl.core.specs import Array
from distrl.offline.estimators import LARGEST_LOG_WEIGHT
from distrl.offline.models.fitting import Fitting
from distrl.offline.models.problem import Problem, Scores

LARGEST_SUPPORTED_RATIO = 20.0
_TOLERATED_SHARE, _TOLERATED_LOSS, _TOLERATED_BIAS = 0.05, 0.25, 0.02
_FEWEST_EFFECTIVE_EPISODES = 50


class Diagnostics(NamedTuple):
    """A weight is that of a whole episode. There are none without ratios."""

    unsupported_share: float  # of the target's actions, in the logged states
    unsupported_error: float  # its standard error
    effective_sample_size: float | None = None
    largest_weight: float | None = None
    mean_weight: float | None = None


def diagnose(problem: Problem, fitting: Fitting) -> Diagnostics:
    log_ratio, log_weight = problem.target.log_ratio, problem.target.log_weight
    if log_ratio is None or log_weight is None:
        return Diagnostics(fitting.unsupported_share(LARGEST_SUPPORTED_RATIO), 0.0)
    share, error = _unsupported(log_ratio)
    logs = log_weight[problem.episodes.is_last]
    weights, effective = np.exp(np.minimum(logs, LARGEST_LOG_WEIGHT)), 0.0
    if np.isfinite(logs.max()):
        relative = np.exp(logs - logs.max())
        effective = relative.sum() ** 2 / np.square(relative).sum()
    return Diagnostics(*map(float, (share, error, effective, weights.max(), weights.mean())))


def warnings(
    problem: Problem,
    found: Diagnostics,
    scores: Scores | None,
    weighted: list[str],
    fields: Mapping[str, Any],
) -> list[str]:
    """`weighted` names the estimators in use that rest on the weights, and `fields` has their results."""
    episodes, said = problem.episodes, []
    effective = found.effective_sample_size or 0.0
    has_sound_weights = effective >= min(_FEWEST_EFFECTIVE_EPISODES, 0.9 * episodes.count)
    if gap := _gap(problem, found, has_sound_weights):
        said.append(
            f"The logs barely support {gap}, so no estimate can be trusted: dm guesses their value, and the "
            "others miss it. Log a policy that explores more, or one nearer to the target."
        )
    if weighted and not has_sound_weights:
        instead = "use --model fqe" if "dm" in weighted else "rely on dm"
        said.append(
            f"The weights leave an effective {effective:.1f} of {episodes.count:,} episodes, so the values "
            f"and intervals of {', '.join(weighted)} are unreliable. Log more episodes, or {instead}."
        )
    if has_sound_weights and not gap and _disagree(fields):
        said.append(
            f"dm and dr ({fields['dr']['v_target']:.4g}) disagree beyond their intervals, and the weights "
            "are sound, so the Q model is biased. Rely on dr."
        )
    if episodes.count < _FEWEST_EFFECTIVE_EPISODES // 2:
        said.append(f"With only {episodes.count} episodes the intervals are too narrow. Log more.")
    if scores and scores.guessed_share > _TOLERATED_SHARE and not gap:
        said.append(
            f"The logs hardly ever show {scores.guessed_share:.0%} of the target's actions in their states, "
            "so dm guesses their value. Log more episodes."
        )
    if scores and not scores.has_converged:
        lower = ", or lower --gamma" if episodes.steps > episodes.count else ""
        said.append(
            f"The Q model has not converged, so dm may be far off. Log more, nearer to the target{lower}."
        )
    if early := int((episodes.is_cut & (episodes.lengths != problem.limit)).sum()):
        said.append(
            f"{early:,} episodes were truncated before the longest one's end. Both values count a truncation "
            "as the end, so they miss what would have followed."
        )
    return said


def _gap(problem: Problem, found: Diagnostics, has_sound_weights: bool) -> str | None:
    """What the logs barely support. One step can decide an episode, and be lost in the share of all."""
    if found.unsupported_share - 2 * found.unsupported_error > _TOLERATED_SHARE:
        return f"{found.unsupported_share:.0%} of the target's actions"
    episodes, log_ratio = problem.episodes, problem.target.log_ratio
    if log_ratio is None:
        return None
    share, error = _unsupported(log_ratio[episodes.starts])
    if episodes.count >= _FEWEST_EFFECTIVE_EPISODES and share - 3 * error > _TOLERATED_SHARE:
        return f"{share:.0%} of the target's first actions"
    if has_sound_weights and found.mean_weight and found.effective_sample_size:
        variance = max(1 / found.effective_sample_size - 1 / episodes.count, 0)
        if found.mean_weight * (1 + 3 * np.sqrt(variance)) < 1 - _TOLERATED_LOSS:
            return f"some actions in {1 - found.mean_weight:.0%} of the target's episodes"
    return None


def _unsupported(log_ratio: Array) -> tuple[float, float]:
    """Over logged steps, the mean of the ratios up to a bound is the target's probability of such actions."""
    supported = np.exp(np.where(log_ratio <= np.log(LARGEST_SUPPORTED_RATIO), log_ratio, -np.inf))
    return max(1 - supported.mean(), 0), supported.std() / np.sqrt(len(supported))


def _disagree(fields: Mapping[str, Any]) -> bool:
    if not ("dm" in fields and "dr" in fields):
        return False
    lows, highs = zip(fields["dm"]["interval"], fields["dr"]["interval"], strict=True)
    return bool(max(lows) - min(highs) > _TOLERATED_BIAS * abs(fields["dr"]["v_target"]))
