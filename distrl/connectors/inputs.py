"""Builds the learner's model inputs from a fragment: what the policy saw, and the views for training."""

from collections.abc import Mapping, Sequence

import numpy as np

from distrl.connectors.normalize import Normalize
from distrl.connectors.pipeline import Pipeline
from distrl.connectors.views import Views
from distrl.core.arrays import concatenate
from distrl.core.fragment import Fragment
from distrl.core.model_inputs import InputIndex, ModelInputs, Scaling
from distrl.core.specs import MASK, Array, Arrays, rows_of
from distrl.core.views import BoundView


class InputBuilder:
    """Implements `InputBuilderProtocol` for the algorithms."""

    def __init__(self, views: Views, pipeline: Pipeline) -> None:
        self.stored = pipeline.stored
        self.plain: Sequence[str] = views.plain
        self.views: Mapping[str, BoundView] = views.bound
        self._pipeline = pipeline

    def __call__(self, fragment: Fragment) -> ModelInputs:
        """Views that are not for acting are left out of the bootstraps, where the future is unknown."""
        found, steps = self.locate(fragment), fragment["valid"].size
        transformed = self.transform(
            {name: np.concatenate(pieces) for name, pieces in found.observations.items()}
        )
        inputs = {name: transformed[name][found.points] for name in self.plain}
        if MASK in fragment.arrays:
            inputs[MASK] = rows_of(fragment[MASK])
        for name, rows in found.rows.items():
            view = self.views[name]
            table = (transformed if view.of_observation else found.steps)[view.column]
            inputs[name] = view.present(table[rows], found.in_episode.get(name))
        return ModelInputs(
            {name: values[:steps] for name, values in inputs.items()},
            {name: values[steps:] for name, values in inputs.items() if len(values) > steps},
        )

    def locate(self, fragment: Fragment) -> InputIndex:
        sample, (length, envs) = next(iter(self.stored)), fragment["valid"].shape
        first = sum(len(rows_of(one)) for one in _margins(fragment, sample)[0])
        every_point = (length + 1) * envs + len(fragment[f"final_{sample}"])
        observations = {name: _observation_pieces(fragment, name) for name in self.stored}
        found = InputIndex(observations, {}, slice(first, first + every_point), {}, {})
        if wanted := {name: view for name, view in self.views.items() if view.training}:
            points = _ViewPoints(fragment, first)
            for name, view in wanted.items():
                count = every_point if view.acting else length * envs
                if view.of_observation:
                    found.rows[name] = points.observation_rows(view.shifts, count)
                else:
                    past, ahead = _margins(fragment, view.column)
                    table = concatenate([*past, fragment.raw_column(view.column), *ahead])
                    found.steps[view.column] = rows_of(table)
                    found.rows[name], found.in_episode[name] = points.step_rows(view, count)
        return found

    def transform(self, stored: Arrays) -> Arrays:
        return self._pipeline.replay(stored)

    def scalings(self) -> list[Scaling] | None:
        connectors = self._pipeline.replayed
        scalings = [one.scaling for one in connectors if type(one) is Normalize]
        return scalings if len(scalings) == len(connectors) else None


def _observation_pieces(fragment: Fragment, name: str) -> list[Array]:
    """Returns the past rows, the fragment's own, each episode's last, and the rows ahead."""
    past, ahead = _margins(fragment, name)
    return [*map(rows_of, past), rows_of(fragment[name]), fragment[f"final_{name}"], *map(rows_of, ahead)]


def _margins(fragment: Fragment, name: str) -> list[list[Array]]:
    """Returns a column's steps from before the fragment, and from after it. Each is one array or none."""
    return [[fragment[key]] if key in fragment.arrays else [] for key in (f"past/{name}", f"ahead/{name}")]


class _ViewPoints:
    """The times at which views are taken: each step, the fragment's last row, and each episode's end."""

    def __init__(self, fragment: Fragment, first_row: int) -> None:
        self._fragment = fragment
        self._first_row = first_row
        (length, self._envs), done = fragment["valid"].shape, fragment.done
        past, ahead = _margins(fragment, "continues")
        continues = np.concatenate([*past, fragment["valid"] & ~done, *ahead])
        before = sum(map(len, past))
        times = np.arange(len(continues))[:, None] - before
        # For each step, the time of its episode's first and last step, as far as the margins reach.
        next_start = np.maximum.accumulate(np.where(continues, -before, times + 1))
        start = np.vstack([np.full((1, self._envs), -before), next_start])[before : before + length + 1]
        end = np.minimum.accumulate(np.where(continues, times[-1], times)[::-1])[::-1]
        end_times, end_envs = done.nonzero()
        self.time = np.concatenate([np.arange(length + 1).repeat(self._envs), end_times + 1])
        self._env = np.concatenate([np.tile(np.arange(self._envs), length + 1), end_envs])
        self._start = np.concatenate([start.ravel(), start[done.nonzero()]])
        self._end = np.concatenate([end[before : before + length].ravel(), self.time[done.size :]])
        # For each step, and each step ahead, the row of the observation that it led to.
        self._next_row = first_row + self._envs + np.arange(end[before:].size).reshape(-1, self._envs)
        self._next_row[:length][done] = first_row + self._envs + done.size + np.arange(len(end_times))
        self._next_row[length:] += len(end_times)

    def observation_rows(self, shifts: Array, count: int) -> Array:
        """[point, shift]. Outside its episode a view repeats the first or the true last observation."""
        time, env = self.time[:count, None], self._env[:count, None]
        wanted = (time + shifts).clip(self._start[:count, None], self._end[:count, None] + 1)
        own = self._first_row + np.arange(count)[:, None]
        earlier = self._first_row + wanted * self._envs + env
        later = self._next_row[(wanted - 1).clip(0, len(self._next_row) - 1), env]
        rows: Array = np.select([wanted < time, wanted > time], [earlier, later], own)
        return rows

    def step_rows(self, view: BoundView, count: int) -> tuple[Array, Array]:
        """[point, shift], and whether each lies within the point's episode."""
        before, after = (sum(map(len, side)) for side in _margins(self._fragment, view.column))
        wanted = self.time[:count, None] + view.shifts
        in_episode = (wanted >= self._start[:count, None]) & (wanted <= self._end[:count, None])
        times = (wanted + before).clip(0, before + len(self._fragment["valid"]) + after - 1)
        return times * self._envs + self._env[:count, None], in_episode
