"""Fitted Q evaluation with a table, for logs with few distinct states. Each fit is then exact."""

from collections.abc import Iterator

import numpy as np

from distrl.core.specs import ALL, Array
from distrl.ope.estimators import following
from distrl.ope.models.features import Features
from distrl.ope.models.problem import Problem, Scores, TableReach

_MOST_CELLS = 50_000
_FEWEST_VISITS = 5  # of a state, on average
_THIN_CELL, _THIN_STATE = 3, 20  # visits of a cell, and of a state's cells on average
_MOST_GUESSED = 0.01
_EXPLAINED = 0.01  # the share of a variance that is worth a larger table
_SURE = 5.0  # standard errors
_MOST_SWEEPS = 20_000
_SETTLED = 1e-9  # relative


def table_states(problem: Problem, features: Features) -> Array | None:
    """[step] its state's number, or None unless a table suits the logs."""
    if (shares := problem.target.shares) is None:
        return None
    most = min(_MOST_CELLS // shares.shape[1], len(shares) // _FEWEST_VISITS)
    if (state := features.states(most)) is None:
        return None
    if _depends_on(problem, state, problem.episodes.time):
        distinct, state = np.unique(problem.episodes.time * most + state, return_inverse=True)
        if len(distinct) > most:
            return None
    elif features.is_one_category:  # a network would have nothing to carry from one state to another
        return state
    return state if _guessed_share(problem, state) <= _MOST_GUESSED else None


def _guessed_share(problem: Problem, state: Array) -> float:
    """Of the target's actions, those with few visits in a state that has few. Elsewhere they lack support."""
    shares = problem.target.shares
    assert shares is not None
    visits = np.zeros((state.max() + 1, shares.shape[1]))
    np.add.at(visits, (state, problem.target.chosen), 1)
    is_thin = (visits < _THIN_CELL) & (visits.mean(1, keepdims=True) < _THIN_STATE)
    return float(np.einsum("sc,sc->", shares, is_thin[state]) / len(state))


def _depends_on(problem: Problem, state: Array, context: Array) -> bool:
    """Whether `context` [step] explains more than chance would of what a state and an action lead to."""
    episodes, shares = problem.episodes, problem.target.shares
    assert shares is not None
    cell = state * shares.shape[1] + problem.target.chosen
    is_seen = (episodes.time + 1 != problem.limit) & ~problem.truncations.is_early
    next_state = following(episodes, np.cos(state))  # any number that tells states apart
    for outcome, rows in ((episodes.reward, ALL), (episodes.is_last, is_seen), (next_state, is_seen)):
        values = outcome[rows] / (np.ptp(outcome * 1.0) or np.abs(outcome * 1.0).max() or 1)
        left = values - _means(cell[rows], values)[cell[rows]]
        # Half of the episodes predict the other half, so that a rare event cannot explain itself.
        group = 2 * context[rows] + episodes.episode[rows] % 2
        gains = left * _means(group, left)[group ^ 1]
        if gains.sum() > max(_EXPLAINED * (left @ left), _SURE * np.sqrt(gains @ gains), 1e-12):
            return True
    return False


def _means(group: Array, values: Array) -> Array:
    """By group, with a zero for the one after the last."""
    size = group.max(initial=0) + 2
    means: Array = np.bincount(group, values, size) / np.maximum(np.bincount(group, minlength=size), 1)
    return means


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
    reach = _reach(problem, state, policy)
    return Scores(q, v, fold_values, has_converged, "fitted Q evaluation with a table", reach)


def _by_steps_left(problem: Problem, rows: Array) -> dict[float, Array]:
    """Before the time limit."""
    left = (problem.limit or np.inf) - problem.episodes.time[rows]
    order = left.argsort()
    distinct, firsts = np.unique(left[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows[order], firsts[1:]), strict=True))


class _Moves:
    """The environment as the steps `rows` show it. A cell is a state and a choice."""

    def __init__(self, problem: Problem, state: Array, policy: Array, rows: Array) -> None:
        episodes, (states, choices), size = problem.episodes, policy.shape, policy.size
        cell = state[rows] * choices + problem.target.chosen[rows]
        self.visits = np.bincount(cell, minlength=size)
        self.reward = np.bincount(cell, episodes.reward[rows], size) / np.maximum(self.visits, 1)
        # A step at the time limit says nothing of where a cell leads. One that was cut earlier says only that
        # the episode went on.
        is_seen, goes_on = episodes.time[rows] + 1 != problem.limit, ~episodes.is_last[rows]
        seen, followed, cut = (
            np.bincount(cell[one], minlength=size)
            for one in (is_seen, goes_on, problem.truncations.is_early[rows])
        )
        moves, counts = np.unique(cell[goes_on] * states + state[rows[goes_on] + 1], return_counts=True)
        self.origin, self.destination = origin, _ = np.divmod(moves, states)
        self.chance = problem.gamma * counts / followed[origin] * (followed + cut)[origin] / seen[origin]
        # [cell] the chance of a next step of which nothing is known
        self.unknown = np.where(seen > 0, (followed == 0) * cut / np.maximum(seen, 1), 1.0)


def _reach(problem: Problem, state: Array, policy: Array) -> TableReach:
    episodes, states = problem.episodes, len(policy)
    moves = _Moves(problem, state, policy, np.arange(episodes.steps))
    is_unlogged, longest = moves.visits == 0, episodes.lengths.max()
    now: Array = np.bincount(state[episodes.starts], minlength=states) / episodes.count
    visits = np.zeros(policy.size)
    lost = late_value = 0.0
    for time in range(problem.limit or _MOST_SWEEPS):
        cells = (now[:, None] * policy).ravel()
        visits += cells
        is_followed = time + 1 != problem.limit
        lost += float(cells @ np.maximum(is_unlogged, problem.gamma * moves.unknown * is_followed))
        late_value += float(cells @ moves.reward) if time >= longest else 0.0
        now = np.bincount(moves.destination, moves.chance * cells[moves.origin], states)
        if now.sum() < _SETTLED:
            break
    unlogged = np.bincount(state) @ (policy * is_unlogged.reshape(policy.shape)).sum(1) / episodes.steps
    cell = state * policy.shape[1] + problem.target.chosen
    before = np.where(episodes.time > 0, np.roll(cell, 1) + 1, 0)
    pair = np.unique(before * policy.size + cell, return_inverse=True)[1]
    step_share = (visits / np.maximum(moves.visits, 1)).max()
    return TableReach(
        lost,
        float(unlogged),
        float(step_share),
        late_value,
        not _depends_on(problem, state, pair),
    )


def _sweeps(problem: Problem, state: Array, policy: Array, rows: Array) -> Iterator[tuple[Array, bool]]:
    """Q [state, choice] with one step left, with two, and so on, and whether it has stopped changing."""
    moves = _Moves(problem, state, policy, rows)
    visits, value = moves.visits.reshape(policy.shape), np.zeros(len(policy))
    state_visits, is_known = visits.sum(1), visits > 0
    while True:
        ahead = np.bincount(moves.origin, moves.chance * value[moves.destination], policy.size)
        table = (moves.reward + ahead).reshape(policy.shape)
        # An action that the logs lack is worth as much as the logged ones, and a state as much as the others.
        sums = (table * visits).sum(1)
        usual = np.where(state_visits > 0, sums / np.maximum(state_visits, 1), sums.sum() / len(rows))
        table = np.where(is_known, table, usual[:, None])
        value, before = (table * policy).sum(1), value
        yield table, bool(np.abs(value - before).max() <= _SETTLED * np.abs(value).max())
