"""Fitted Q evaluation with a table, for logs with few distinct states. Each fit is then exact.

A cell is a pair of a state and an action, numbered `state * choices + action`.
"""

from collections.abc import Iterator

import numpy as np

from distrl.core.specs import ALL, Array
from distrl.ope.problem import Problem, QValues, TableSupport, next_values

_MAX_CELLS = 50_000
_MIN_VISITS = 5  # of a state, on average
_SPARSE_CELL, _SPARSE_STATE = 3, 20  # visits of a cell, and of a state's cells on average
_MAX_SPARSE_SHARE = 0.01
_MIN_EXPLAINED = 0.01  # the share of a variance that is worth a larger table
_SIGNIFICANT_ERRORS = 5.0  # standard errors
_MAX_SWEEPS = 20_000
_TOLERANCE = 1e-9  # relative


def fit_table(problem: Problem) -> QValues | None:
    """Returns None unless a table suits the logs."""
    if (probs := problem.target.probs) is None:
        return None
    max_states, time = min(_MAX_CELLS // probs.shape[1], len(probs) // _MIN_VISITS), problem.episodes.time
    if (state := problem.features.state_numbers(max_states)) is None:
        return None
    table = _Table(problem, probs, state)
    if table.outcomes_depend_on(time):
        distinct, state = np.unique(time * max_states + state, return_inverse=True)
        if len(distinct) > max_states:
            return None
        table = _Table(problem, probs, state)
    elif problem.features.is_one_category:  # a network could not generalise from one state to another
        return table.fit()
    return table.fit() if table.sparse_share() <= _MAX_SPARSE_SHARE else None


class _Table:
    """The logs by their `state` [step], with the target's action probabilities `probs` [step, choice]."""

    def __init__(self, problem: Problem, probs: Array, state: Array) -> None:
        self.problem, self.probs, self.state = problem, probs, state
        self.cell = state * probs.shape[1] + problem.target.taken_index  # [step]
        totals = np.stack([np.bincount(state, column) for column in probs.T], 1)
        self.policy = totals / totals.sum(1, keepdims=True)  # [state, choice]

    def sparse_share(self) -> float:
        """The share of the target's actions that are seldom logged, in states that are seldom logged too."""
        visits = np.bincount(self.cell, minlength=self.policy.size).reshape(self.policy.shape)
        is_sparse = (visits < _SPARSE_CELL) & (visits.mean(1, keepdims=True) < _SPARSE_STATE)
        return float(np.einsum("sc,sc->", self.probs, is_sparse[self.state]) / len(self.state))

    def outcomes_depend_on(self, context: Array) -> bool:
        """Whether `context` [step] explains more of what a cell leads to than chance would."""
        problem, episodes = self.problem, self.problem.episodes
        is_known = (episodes.time + 1 != problem.time_limit) & ~problem.truncations.is_early
        next_state = next_values(episodes, np.cos(self.state))  # any number that tells states apart
        for outcome, rows in ((episodes.reward, ALL), (episodes.is_last, is_known), (next_state, is_known)):
            values = outcome[rows] / (np.ptp(outcome * 1.0) or np.abs(outcome * 1.0).max() or 1)
            residuals = values - _group_means(self.cell[rows], values)[self.cell[rows]]
            # Half of the episodes predict the other half, so that a rare event cannot explain itself.
            group = 2 * context[rows] + episodes.episode[rows] % 2
            gains = residuals * _group_means(group, residuals)[group ^ 1]
            noise = _SIGNIFICANT_ERRORS * np.sqrt(gains @ gains)
            if gains.sum() > max(_MIN_EXPLAINED * (residuals @ residuals), noise, 1e-12):
                return True
        return False

    def fit(self) -> QValues:
        """Under a time limit, a step takes its values from the sweep for the number of steps it has left."""
        problem, episodes, limit = self.problem, self.problem.episodes, self.problem.time_limit
        q, v = np.empty((2, episodes.steps))
        fold_values, has_converged = np.empty(problem.folds), True
        for fold, training in enumerate(problem.training_steps):
            rows = np.flatnonzero(problem.fold == fold)
            steps_left = (limit or np.inf) - episodes.time[rows]
            rows, steps_left, start = rows[steps_left.argsort()], np.sort(steps_left), 0
            for sweep, (table, has_settled) in enumerate(_EmpiricalMDP(self, training).sweeps(), 1):
                is_final = has_settled or sweep == (limit or _MAX_SWEEPS)
                end = len(rows) if is_final else int(steps_left.searchsorted(sweep, "right"))
                due, start = rows[start:end], end
                q[due] = table.ravel()[self.cell[due]]
                v[due] = (table[self.state[due]] * self.probs[due]).sum(1)
                if is_final:
                    break
            has_converged &= has_settled or bool(limit)
            fold_values[fold] = (table * self.policy).sum(1)[self.state[episodes.starts]].mean()
            problem.progress((fold + 1) / problem.folds)
        return QValues(q, v, fold_values, has_converged, "fitted Q evaluation with a table", self._support())

    def _support(self) -> TableSupport:
        """Follows the target's state distribution through the MDP of all the logs."""
        problem, episodes, state, policy = self.problem, self.problem.episodes, self.state, self.policy
        mdp = _EmpiricalMDP(self, np.arange(episodes.steps))
        is_unlogged, longest = mdp.visits == 0, episodes.lengths.max()
        occupancy: Array = np.bincount(state[episodes.starts], minlength=len(policy)) / episodes.count
        visits, unsupported, late_value = np.zeros(policy.size), 0.0, 0.0
        for time in range(problem.time_limit or _MAX_SWEEPS):
            cells = (occupancy[:, None] * policy).ravel()
            visits += cells
            continues = time + 1 != problem.time_limit
            unsupported += float(cells @ np.maximum(is_unlogged, problem.gamma * mdp.unknown * continues))
            late_value += float(cells @ mdp.reward) if time >= longest else 0.0
            occupancy = np.bincount(mdp.destination, mdp.discounted_prob * cells[mdp.origin], len(policy))
            if occupancy.sum() < _TOLERANCE:
                break
        unlogged_steps = np.bincount(state) @ (policy * is_unlogged.reshape(policy.shape)).sum(1)
        previous_cell = np.where(episodes.time > 0, np.roll(self.cell, 1) + 1, 0)
        _, cell_pair = np.unique(previous_cell * policy.size + self.cell, return_inverse=True)
        return TableSupport(
            unsupported_episodes=unsupported,
            unsupported_actions=float(unlogged_steps / episodes.steps),
            max_step_weight=float((visits / np.maximum(mdp.visits, 1)).max()),
            late_value=late_value,
            is_markov=not self.outcomes_depend_on(cell_pair),
        )


class _EmpiricalMDP:
    """The rewards [cell] and the transitions from `origin` cells to `destination` states in some `rows`."""

    def __init__(self, table: _Table, rows: Array) -> None:
        problem, episodes, cell = table.problem, table.problem.episodes, table.cell[rows]
        self._policy, states, size = table.policy, len(table.policy), table.policy.size
        self.visits = np.bincount(cell, minlength=size)
        self.reward = np.bincount(cell, episodes.reward[rows], size) / np.maximum(self.visits, 1)
        # A step at the time limit says nothing of where a cell leads. One that was truncated earlier says
        # only that the episode went on.
        has_next = ~episodes.is_last[rows]
        observed = np.bincount(cell[episodes.time[rows] + 1 != problem.time_limit], minlength=size)
        followed = np.bincount(cell[has_next], minlength=size)
        censored = np.bincount(cell[problem.truncations.is_early[rows]], minlength=size)
        pairs = cell[has_next] * states + table.state[rows[has_next] + 1]
        transitions, counts = np.unique(pairs, return_counts=True)
        self.origin, self.destination = origin, _ = np.divmod(transitions, states)
        continued = followed + censored
        self.discounted_prob = (
            problem.gamma * counts / followed[origin] * continued[origin] / observed[origin]
        )
        # [cell] the chance of a next step of which nothing is known
        self.unknown = np.where(observed > 0, (followed == 0) * censored / np.maximum(observed, 1), 1.0)

    def sweeps(self) -> Iterator[tuple[Array, bool]]:
        """Yields Q [state, choice] with one step left, with two, and so on, and whether it has settled."""
        policy = self._policy
        visits, v = self.visits.reshape(policy.shape), np.zeros(len(policy))
        state_visits, total, is_logged = visits.sum(1), visits.sum(), visits > 0
        while True:
            future = np.bincount(self.origin, self.discounted_prob * v[self.destination], policy.size)
            q = (self.reward + future).reshape(policy.shape)
            # An action that the logs lack gets the mean of the logged ones, and a state that of the others.
            sums = (q * visits).sum(1)
            default = np.where(state_visits > 0, sums / np.maximum(state_visits, 1), sums.sum() / total)
            q = np.where(is_logged, q, default[:, None])
            v, previous = (q * policy).sum(1), v
            yield q, bool(np.abs(v - previous).max() <= _TOLERANCE * np.abs(v).max())


def _group_means(group: Array, values: Array) -> Array:
    """[group] with a zero for the group after the last."""
    size = group.max(initial=0) + 2
    means: Array = np.bincount(group, values, size) / np.maximum(np.bincount(group, minlength=size), 1)
    return means
