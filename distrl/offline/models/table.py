"""Fitted Q evaluation with a table, for logs with few distinct states. Each fit is then exact."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distrl.core.specs import ALL, Array
from distrl.offline.estimators import following
from distrl.offline.models.features import Features
from distrl.offline.models.problem import Problem, Scores

_MOST_CELLS = 50_000
_FEWEST_VISITS = 5  # of a state, on average
_THIN_CELL, _THIN_STATE = 3, 20  # visits of a cell, and of a state's cells on average
_MOST_GUESSED = 0.01
_EXPLAINED = 0.01  # the share of a variance that is worth a larger table
_SURE = 5.0  # standard errors
_MOST_SWEEPS = 20_000
_SETTLED = 1e-9  # relative


class States(NamedTuple):
    of_steps: Array  # [step]
    guessed_share: float


def table_states(problem: Problem, features: Features) -> States | None:
    """None unless a table suits the logs."""
    if (shares := problem.target.shares) is None:
        return None
    most = min(_MOST_CELLS // shares.shape[1], len(shares) // _FEWEST_VISITS)
    if (state := features.states(most)) is None:
        return None
    if _depends_on_time(problem, state):
        distinct, state = np.unique(problem.episodes.time * most + state, return_inverse=True)
        if len(distinct) > most:
            return None
    elif features.is_one_category:  # a network would have nothing to carry from one state to another
        return States(state, _guessed_share(problem, state))
    guessed = _guessed_share(problem, state)
    return States(state, guessed) if guessed <= _MOST_GUESSED else None


def _guessed_share(problem: Problem, state: Array) -> float:
    """Of the target's actions, those with few visits in a state that has few. Elsewhere they lack support."""
    shares = problem.target.shares
    assert shares is not None
    visits = np.zeros((state.max() + 1, shares.shape[1]))
    np.add.at(visits, (state, problem.target.chosen), 1)
    is_thin = (visits < _THIN_CELL) & (visits.mean(1, keepdims=True) < _THIN_STATE)
    return float(np.einsum("sc,sc->", shares, is_thin[state]) / len(state))


def _depends_on_time(problem: Problem, state: Array) -> bool:
    """Whether the step's number explains more than chance would of what a state and an action lead to."""
    episodes, shares = problem.episodes, problem.target.shares
    assert shares is not None
    cell, is_seen = state * shares.shape[1] + problem.target.chosen, episodes.time + 1 != problem.limit
    next_state = following(episodes, np.cos(state))  # any number that tells states apart
    for outcome, rows in ((episodes.reward, ALL), (episodes.is_last, is_seen), (next_state, is_seen)):
        values = outcome[rows] / (np.abs(outcome * 1.0).max() or 1)
        left = values - _means(cell[rows], values)[cell[rows]]
        # Half of the episodes predict the other half, so that a rare event cannot explain itself.
        group = 2 * episodes.time[rows] + episodes.episode[rows] % 2
        gains = left * _means(group, left)[group ^ 1]
        if gains.sum() > max(_EXPLAINED * (left @ left), _SURE * np.sqrt(gains @ gains), 1e-12):
            return True
    return False


def _means(group: Array, values: Array) -> Array:
    """By group, with a zero for the one after the last."""
    size = group.max(initial=0) + 2
    means: Array = np.bincount(group, values, size) / np.maximum(np.bincount(group, minlength=size), 1)
    return means


def fitted_table(problem: Problem, states: States) -> Scores:
    episodes, target, state = problem.episodes, problem.target, states.of_steps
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
    return Scores(q, v, fold_values, has_converged, "fitted Q evaluation with a table", states.guessed_share)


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
