"""Chooses an actor's actions by search, and carries the trees over from one real step to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from distrl.agent.search.lookahead import Lookahead
from distrl.core.interfaces import SearchingProtocol
from distrl.core.specs import Arrays
from distrl.envs.batch import BatchStep

_SECOND_CHECK = 256  # steps until the environment is checked again; the interval then doubles


class SelfPlay:
    def __init__(self, acting: SearchingProtocol, lookahead: Lookahead, envs: Sequence[Any]) -> None:
        self._planner, self._envs, self.close = acting.planner(lookahead, len(envs)), envs, lookahead.close
        self._so_far = np.zeros((len(envs), 2))  # each episode's steps and return
        self._acting, self._lookahead = acting, lookahead
        self._steps = self._next_check = 0

    def skip_first_trial(self) -> None:
        """For an untrained network, which reaches no states that the learner's own check did not."""
        self._next_check = _SECOND_CHECK

    def explore(self, inputs: Arrays) -> Arrays:
        if self._steps == self._next_check:
            self._lookahead.check(self._envs[0], self._acting)
            self._next_check = max(2 * self._steps, _SECOND_CHECK)
        self._steps += 1
        return self._planner.plan(self._envs, inputs, self._so_far, explores=True).columns

    def note(self, step: BatchStep) -> None:
        ended = step.terminated | step.truncated
        self._so_far[:, 0] += 1
        self._so_far[:, 1] += step.reward
        self._so_far[ended] = 0
        self._planner.follow(step.obs, step.mask, ended)
