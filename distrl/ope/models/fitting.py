"""Picks a model. torch is imported only for one that needs it."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from distrl.core.specs import Array
from distrl.ope.models.features import Features
from distrl.ope.models.own import own_scores
from distrl.ope.models.problem import Problem, Scores
from distrl.ope.models.table import fitted_table, table_states

MODELS = ("fqe", "regression")


class Fitting:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @cached_property
    def _features(self) -> Features:
        return Features(self._problem.target.seen, self._problem.target.columns)

    def scores(self, model: Any) -> Scores:
        """`model` is one of `MODELS`, or the user's own."""
        problem = self._problem
        if not isinstance(model, str):
            return own_scores(problem, model)
        if model == "fqe" and (states := table_states(problem, self._features)) is not None:
            return fitted_table(problem, states)
        from distrl.ope.models.fitted import fitted_q
        from distrl.ope.models.regression import q_regression

        with _computing():
            return (fitted_q if model == "fqe" else q_regression)(problem, self._features)

    def unsupported_shares(self, largest_ratio: float) -> tuple[float, float]:
        from distrl.ope.models.behavior import unsupported_shares

        with _computing():
            return unsupported_shares(self._problem.target, self._features, largest_ratio, self._problem.rng)

    def is_cut_by_state(self) -> bool:
        episodes = self._problem.episodes

        def describe(rows: Array) -> Array:
            return np.column_stack([*self._features(rows), episodes.action[rows], episodes.reward[rows]])

        return self._problem.truncations.depend_on(describe, self._problem.rng)


def _computing() -> AbstractContextManager[None]:
    """The networks are small: a second thread gains little, and on a busy machine it stalls the first."""
    from distrl.compute.device import computing_on

    return computing_on("cpu", 1)
