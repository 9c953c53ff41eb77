"""Hindsight experience replay (Andrychowicz et al. 2017): a step gets a goal that its episode achieved later.

Goals are drawn anew each time that a step is. The replay is on the host, since the environment's own code
computes the rewards. It holds observations as they came, so the connectors see only the new goal.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import Uploader
from distrl.core.fragment import Fragment
from distrl.core.goals import GoalOutcomes, GoalPairs, Hindsight
from distrl.core.interfaces import Tensors
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import WHOLE, Ranks, Shard
from distrl.core.rewards import RewardSignal
from distrl.core.specs import Array, Arrays, ArraySpec
from distrl.replay.buffer import STEP, TERMINATED, ReplayBuffer
from distrl.replay.futures import FutureIndex
from distrl.replay.inputs import ReplayInputs, on_device
from distrl.replay.sampler import ReplaySampler, Transitions

FURTHER_REWARD = "further_reward"  # a step's reward beyond `compute_reward`, which it keeps with any goal


def hindsight_steps(hindsight: Hindsight | None) -> dict[str, ArraySpec]:
    """The columns beside observations that a replay must hold for hindsight."""
    return dict.fromkeys((FURTHER_REWARD, *hindsight.info), ArraySpec((), "float32")) if hindsight else {}


class Relabeling:
    """What a learner knows of its environment's goals. Several samplers may share it."""

    def __init__(self, hindsight: Hindsight, ranks: Ranks) -> None:
        self.share, self.columns, self.info = hindsight.share, hindsight.columns, hindsight.info
        self.outcomes = GoalOutcomes(hindsight.env.open(), ranks)
        self.close = hindsight.env.close

    def completed(self, batch: Fragment) -> Fragment:
        """Adds the column `FURTHER_REWARD`. All ranks must call this together."""
        valid = batch["valid"]
        pairs = GoalPairs(
            {name: batch.following(achieved)[valid] for name, achieved in self.columns.items()},
            {name: batch[name][:-1][valid] for name in self.columns},
            {name: batch[name][valid] for name in self.info},
        )
        next_goals = {name: batch.following(name)[valid] for name in self.columns}
        further = np.zeros(valid.shape, np.float32)
        further[valid] = self.outcomes.compare(
            pairs, next_goals, batch["reward"][valid], batch["terminated"][valid]
        )
        return replace(batch, arrays=batch.arrays | {FURTHER_REWARD: further})

    def for_units(self, batch: Fragment) -> Fragment:
        """Rewards of the size that the critics will see, although no real step may have reached its goal."""
        sizes = np.maximum(np.abs(batch["reward"]), np.float32(self.outcomes.size_at_goal))
        return replace(batch, arrays=batch.arrays | {"reward": sizes})

    def state(self) -> Arrays:
        return prefixed("hindsight", self.outcomes.state())

    def load(self, state: Arrays) -> None:
        self.outcomes.load(section("hindsight", state))


class HindsightSampler(ReplaySampler):
    _RECENCY_FOR_ALL_STEPS = np.inf  # the steps that get new goals are drawn whatever their age

    def __init__(
        self,
        buffer: ReplayBuffer,
        builder: InputBuilderProtocol,
        signals: Mapping[str, RewardSignal],
        n_step: int,
        exponent: float,
        seed: int,
        upload: Uploader,
        shard: Shard = WHOLE,
        *,
        relabeling: Relabeling,
    ) -> None:
        super().__init__(buffer, builder, signals, n_step, exponent, seed, upload, shard)
        self._relabeling, self._futures = relabeling, FutureIndex(buffer, relabeling.columns)
        self._goal_inputs = [
            _GoalInputs(buffer, builder, upload, acting_only) for acting_only in (False, True)
        ]
        self._seed = seed, 2, shard.ranks.rank
        self._goal_rows = np.zeros(0, np.int64)  # of the latest draw

    def draw(self, updates: range, size: int) -> Tensor | None:
        """Also draws the rows' goals. Unless priorities choose them, rows for new goals have weights."""
        if (drawn := super().draw(updates, size)) is None:
            return None
        rng = np.random.default_rng([*self._seed, updates.start])  # so a checkpoint needs no generator
        rows, futures = drawn.flatten(), self._futures
        (chosen,) = np.nonzero(rng.random(len(rows)) < self._relabeling.share)
        futures.refresh()
        if not self.is_prioritized and futures.has_steps:
            others = torch.from_numpy(futures.draw_steps(rng.random(len(chosen))))
            rows[chosen] = torch.where(
                (others >= self._oldest) & self._is_usable(others), others, rows[chosen]
            )
        self._goal_rows = np.full(len(rows), -1)
        self._goal_rows[chosen] = futures.draw_later(rows.numpy()[chosen], rng.random(len(chosen)))
        return rows.view_as(drawn)

    def transitions(self, rows: Tensor) -> Transitions:
        """`rows` are those of the latest draw."""
        return self.relabeled(rows.flatten(), self._goal_rows)

    def relabeled(self, rows: Tensor, goal_rows: Array) -> Transitions:
        """Each row's goal is what was achieved at its `goal_rows`, or its own where that is -1.

        An n-step return stops at that row, since the actions after it lead away from the goal. An episode
        that terminated does so with any goal: a return that gets there has its last observation's goal.
        """
        buffer, relabeling = self._buffer, self._relabeling
        (chosen,) = np.nonzero(goal_rows >= 0)
        goals = {name: buffer.get(one, goal_rows[chosen]) for name, one in relabeling.columns.items()}
        here, goes_on = rows, torch.ones(len(rows), dtype=torch.bool)
        reward, discount = torch.zeros(len(rows), len(self._gammas)), torch.ones(len(self._gammas))
        has_ended = torch.zeros_like(goes_on)
        for _ in range(self._n_step):
            step = buffer.read_all(["kind", "next", *self._reward_columns], here)
            goes_on &= step["kind"] == STEP
            (wanted,) = np.nonzero(goes_on.numpy()[chosen])
            own = chosen[wanted]
            step["reward"].numpy()[own], has_ended.numpy()[own] = self._outcomes(
                here.numpy()[own], step["next"].numpy()[own], {n: one[wanted] for n, one in goals.items()}
            )
            reward += discount * self._rewards(step) * goes_on[:, None]
            discount = torch.where(goes_on[:, None], discount * self._gammas, discount)
            here = torch.where(goes_on, step["next"], here)
            goes_on &= ~has_ended & (here != torch.from_numpy(goal_rows))
        has_ended |= buffer.read("kind", here) == TERMINATED
        discount = discount * ~(has_ended[:, None] & self._is_episodic)
        steps = {"action": buffer.read("action", rows), "reward": reward, "discount": discount}
        action, reward, discount = on_device(steps, self._upload).values()
        inputs, following = (
            read.with_goals(at, chosen, goals)
            for read, at in zip(self._goal_inputs, (rows, here), strict=True)
        )
        return Transitions(inputs, action, reward, discount, following)

    def _outcomes(self, rows: Array, following: Array, goals: Arrays) -> tuple[Array, Array]:
        buffer, relabeling = self._buffer, self._relabeling
        achieved = {name: buffer.get(one, following) for name, one in relabeling.columns.items()}
        info = {name: buffer.get(name, rows) for name in relabeling.info}
        rewards, ends = relabeling.outcomes(GoalPairs(achieved, goals, info))
        return rewards + buffer.get(FURTHER_REWARD, rows), ends


class _GoalInputs(ReplayInputs):
    def with_goals(self, rows: Tensor, chosen: Array, goals: Arrays) -> Tensors:
        """The `chosen` rows get these `goals` [chosen, ...], and so does every observation in their views."""
        self._points, self._chosen, self._goals = len(rows), chosen, goals
        return self(rows)

    def _observations(self, rows: Tensor, names: list[str]) -> Tensors:
        """`rows` is [point * shift]."""
        if not names:
            return {}
        stored = {n: one.numpy() for n, one in self._buffer.read_all(self._buffer.observations, rows).items()}
        for name, goals in self._goals.items():
            stored[name].reshape(self._points, -1, *goals.shape[1:])[self._chosen] = goals[:, None]
        transformed = self._builder.transform(stored)
        return self._upload.arrays({name: transformed[name] for name in names})
