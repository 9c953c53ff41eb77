"""Fitted Q evaluation with a table, for logs with few distinct states. Each fit is then exact."""

from collections.abc import Iterator

import numpy as np

from distrl.core.specs import Array
from distrl.offline.models.features import Features
from distrl.offline.models.problem import Problem, Scores

_MOST_CELLS = 50_000
_FEWEST_VISITS = 5  # of a state, on average
_MOST_SWEEPS = 20_000
_SETTLED = 1e-9  # relative


def table_states(problem: Problem, features: Features) -> Array | None:
    """[step] each one's state, if a table suits the logs."""
    if (shares := problem.target.shares) is None:
        return None
    return features.states(min(_MOST_CELLS // shares.shape[1], len(shares) // _FEWEST_VISITS))


def fitted_table(problem: Problem, state: Array) -> Scores:
    episodes, target = problem.episodes, problem.target
    assert target.shares is not None
    policy = np.stack([np.bincount(state, one) for one in target.shares.T], 1)
    policy = policy / policy.sum(1, keepdims=True)
    q, v = np.empty((2, episodes.steps))
    fold_values, has_converged = np.empty(problem.folds), True
    for fold, training in enumerate(problem.training_steps):
        (rows,) = (problem.step_fold == fold).nonzero()
        waiting = _by_steps_left(problem, rows)
        for left, (table, has_settled) in enumerate(_sweeps(problem, state, policy, training), 1):
            is_final = has_settled or left == (problem.limit or _MOST_SWEEPS)
            for due in [waiting.pop(one) for one in (list(waiting) if is_final else {left} & waiting.keys())]:
                each = table[state[due]]
                q[due], v[due] = table[state[due], target.chosen[due]], (each * target.shares[due]).sum(1)
            if is_final:
                break
        has_converged &= has_settled or bool(problem.limit)
        fold_values[fold] = (table * policy).sum(1)[state[episodes.starts]].mean()
        problem.advance((fold + 1) / problem.folds)
    return Scores(q, v, fold_values, has_converged, "fitted Q evaluation with a table")


def _by_steps_left(problem: Problem, rows: Array) -> dict[float, Array]:
    """Before the time limit."""
    left = (problem.limit or np.inf) - problem.episodes.time[rows]
    order = left.argsort()
    distinct, firsts = np.unique(left[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows[order], firsts[1:]), strict=True))


def _sweeps(problem: Problem, state: Array, policy: Array, rows: Array) -> Iterator[tuple[Array, bool]]:
    """Q [state, choice] with one step left, with two, and so on, and whether it has stopped changing."""
    episodes, (states, choices) = problem.episodes, policy.shape
    cell = state[rows] * choices + problem.target.chosen[rows]
    visits = np.bincount(cell, minlength=policy.size)
    reward = np.bincount(cell, episodes.reward[rows], policy.size) / np.maximum(visits, 1)
    # What follows a step at the time limit is never seen, so such a step says nothing of where a cell leads.
    is_seen = episodes.time[rows] + 1 != problem.limit
    goes_on = is_seen & ~episodes.is_last[rows]
    moves, counts = np.unique(cell[goes_on] * states + state[rows[goes_on] + 1], return_counts=True)
    origin, destination = np.divmod(moves, states)
    chance = problem.gamma * counts / np.bincount(cell[is_seen], minlength=policy.size)[origin]
    visits, value = visits.reshape(policy.shape), np.zeros(states)
    state_visits, is_known = visits.sum(1), visits > 0
    while True:
        table = (reward + np.bincount(origin, chance * value[destination], policy.size)).reshape(policy.shape)
        # An action that the logs lack is worth as much as the logged ones, and a state as much as the others.
        sums = (table * visits).sum(1)
        usual = np.where(state_visits > 0, sums / np.maximum(state_visits, 1), sums.sum() / len(rows))
        table = np.where(is_known, table, usual[:, None])
        value, before = (table * policy).sum(1), value
        yield table, bool(np.abs(value - before).max() <= _SETTLED * np.abs(value).max())
