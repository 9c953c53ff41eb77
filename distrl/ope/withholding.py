"""Which values and intervals the logs cannot support, and why. Each reason names its remedy."""

from typing import NamedTuple

from distrl.ope.diagnostics import Support
from distrl.ope.models.problem import Problem, Scores

FEWEST_EPISODES = 30  # for an interval
_FEWEST_EFFECTIVE = 50
_LEAST_EFFECTIVE_SHARE = 0.25  # for a value alone, from logs that are too small for the above
_MOST_LOST = 0.05
_RARE_EPISODES, _RARE_SHARE = 5, 1e-3  # what any logs may lack by chance
_EXPLORE = "Log a policy that explores more, or one nearer to the target"


class Withheld(NamedTuple):
    """Why there is no value, or else why there is no interval. Empty where there is one."""

    value: str = ""
    interval: str = ""


def refuse_all(problem: Problem, is_cut_by_state: bool) -> str:
    """Why not even the logs' own value is known."""
    if problem.truncations.unseen(problem.gamma)[0] > _MOST_LOST:
        return _stopping_early(problem)
    cut = int(problem.truncations.is_early.sum())
    return is_cut_by_state * (
        f"{cut:,} episodes were truncated early, in states unlike the others, so the logs do not show what "
        "would have followed. If those are real ends, mark them as terminated"
    )


def refuse_weights(problem: Problem, support: Support) -> Withheld:
    """For the estimators that rest on them."""
    count, effective = problem.episodes.count, support.diagnostics.effective_sample_size
    if effective is None:
        return Withheld(problem.target.why_no_ratio)
    if gap := _gap(support):
        return Withheld(gap)
    if support.excess > _MOST_LOST:
        return Withheld(
            "the logged actions occur more often than action_prob says. Log the probability with which each "
            "was drawn, with all its digits"
        )
    few = f"the weights leave an effective {effective:.1f} of {count:,} episodes. {_more(problem)}"
    if effective < min(_FEWEST_EFFECTIVE, _LEAST_EFFECTIVE_SHARE * count):
        return Withheld(few)
    if support.lost_weight > _MOST_LOST:
        return Withheld(_lacking(support.lost_weight))
    is_few = effective < min(_FEWEST_EFFECTIVE, 0.9 * count)
    return Withheld(interval=_no_interval(problem, support.lost_episodes) or (few if is_few else ""))


def refuse_model(problem: Problem, support: Support, scores: Scores) -> Withheld:
    """For dm. An interval that is refused here can still come from dr."""
    table = scores.table
    if gap := (_lacking(table.lost) if table.lost > _MOST_LOST else "") if table else _gap(support):
        return Withheld(gap)
    if not scores.has_converged:
        lower = ", or lower --gamma" if problem.episodes.steps > problem.episodes.count else ""
        return Withheld(f"the Q model has not converged. Log more episodes, nearer to the target{lower}")
    if table and table.is_markov:
        return Withheld(interval=_no_interval(problem, table.lost))
    return Withheld(interval="only dr's interval can bound the Q model's bias, and there is none")


def _gap(support: Support) -> str:
    if support.lost_actions > _MOST_LOST:
        return f"the logs lack {support.lost_actions:.0%} of the target's actions. {_EXPLORE}"
    return _lacking(support.lost_episodes) if support.lost_episodes > _MOST_LOST else ""


def _lacking(share: float) -> str:
    shown = f"{min(share, 1):.{0 if share > _MOST_LOST else 1}%}"
    return f"the logs lack what the target does in about {shown} of its episodes. {_EXPLORE}"


def _stopping_early(problem: Problem) -> str:
    _, step = problem.truncations.unseen(problem.gamma)
    return (
        f"the logs stop while episodes are still open, and too few show what follows step {step:,}. Log for "
        "longer, or lower --gamma. If a time limit ended them, mark them as truncated"
    )


def _more(problem: Problem) -> str:
    nearer = "whole ones" if problem.truncations.is_early.any() else "more"
    return f"Log {nearer}, from a policy nearer to the target"


def _no_interval(problem: Problem, lost: float) -> str:
    count = problem.episodes.count
    if count < FEWEST_EPISODES:
        return f"there are only {count} episodes. Log at least {FEWEST_EPISODES}"
    rare = max(_RARE_EPISODES / count, _RARE_SHARE)
    if lost > rare:
        return _lacking(lost)
    if problem.truncations.unseen(problem.gamma)[0] > rare:
        return _stopping_early(problem)
    if problem.returns.min() == problem.returns.max():
        return "all logged returns are equal, so they do not show how far others may lie. Log more episodes"
    return ""
