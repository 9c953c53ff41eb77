"""Connectors in order."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distrl.connectors import registry
from distrl.connectors.connector import Connector
from distrl.connectors.registry import Entry
from distrl.connectors.stage import Stage, stage_for
from distrl.core.errors import InputError, suggest
from distrl.core.fragment import Fragment
from distrl.core.parameters import prefixed, section
from distrl.core.spaces import Actions
from distrl.core.specs import ALL, Array, Arrays, Columns, Index, is_observation, rows_of


class Pipeline:
    """Runs connectors on batches with a row for each of `slots` environments or agents, or some of them.

    environment -> record -> (what a fragment stores) -> replay -> policy

    A fragment is cut before the first connector that learns, so its data stays true as statistics move, or
    after one that makes rewards, so that it finds its own columns there.
    """

    def __init__(
        self,
        connectors: Iterable[Connector | Entry],
        columns: Columns,
        slots: int = 1,
        *,
        seed: int = 0,
        actions: Actions | None = None,
    ) -> None:
        """`columns` describe what comes in. `actions` makes it the pipeline back to that action space."""
        self._input, self._slots, self._seed, self._actions = columns, slots, seed, actions
        self._stages: list[Stage] = []
        self._arrange([_connector(one) for one in connectors])

    @property
    def names(self) -> list[str]:
        return [stage.name for stage in self._stages]

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages)

    @property
    def replayed(self) -> list[Connector]:
        """Those that change an observation after it is stored."""
        return [stage.connector for stage in self._replaying if stage.does("observation")]

    def __iter__(self) -> Iterator[Connector]:
        return (stage.connector for stage in self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __contains__(self, which: object) -> bool:
        return which in self.names or which in list(self)

    def __getitem__(self, which: int | str) -> Connector:
        return self._stages[self._index(which)].connector

    def __repr__(self) -> str:
        return " -> ".join(self.names)

    def insert(self, before: int | str, connector: Connector | Entry) -> None:
        """Before the connector with that name or index. Like `remove`, it clears what episodes carry."""
        connectors = list(self)
        connectors.insert(before if isinstance(before, int) else self._index(before), _connector(connector))
        self._edit(connectors)

    def remove(self, which: int | str) -> Connector:
        connectors = list(self)
        removed = connectors.pop(self._index(which))
        self._edit(connectors)
        return removed

    def to_config(self) -> list[Entry]:
        """What the constructor takes to build it again. `state` holds what it has learned."""
        return [registry.entry_of(connector) for connector in self]

    def state(self) -> Arrays:
        return self._state_of(self._stages)

    def acting_state(self) -> Arrays:
        """The part of `state` that acting needs."""
        return self._state_of([one for one in self._stages if one.does("observation") or one.does("action")])

    def load(self, state: Arrays) -> None:
        for key, stage in self._keyed():
            if own := section(key, state):
                stage.load(own)

    def clear(self, slots: Index = ALL) -> None:
        """Their episodes have ended."""
        for stage in self._stages:
            stage.clear(slots)

    def observation(self, obs: Arrays, slots: Index = ALL) -> Arrays:
        return self.replay(self.record(obs, slots))

    def record(self, obs: Arrays, slots: Index = ALL) -> Arrays:
        for stage in self._recording:
            obs = stage.observation(obs, slots)
        return obs

    def replay(self, obs: Arrays) -> Arrays:
        """Of any stored rows."""
        for stage in self._replaying:
            obs = stage.observation(obs, ALL)
        return obs

    def action(self, actions: Array, slots: Index = ALL) -> Any:
        for stage in self._stages:
            actions = stage.action(actions, slots)
        return actions

    def learn(self, batch: Fragment) -> None:
        if not any(stage.does("learn") for stage in self._replaying) or not batch.steps:
            return
        obs = {name: batch[name][:-1][batch["valid"]] for name in self.stored}
        for stage in self._replaying:
            stage.learn(obs)
            if stage is not self._replaying[-1]:
                obs = stage.observation(obs, ALL)

    def rewards(self, batch: Fragment) -> Arrays:
        """The reward columns [time, env] that connectors change or add."""
        paying, valid = [stage for stage in self._stages if stage.does("reward")], batch["valid"]
        if not paying or not batch.steps:
            return {}
        names = [name for name in batch.arrays if name.startswith("reward")]
        steps = {name: batch[name][valid] for name in (*names, "action", "terminated", "truncated")}
        read = self.stored if any(stage.pays_for_observations for stage in paying) else {}
        obs = {name: batch[name][:-1][valid] for name in read}
        following = {name: batch.following(name)[valid] for name in read}
        changed: Arrays = {}
        for stage in self._stages[: self._stages.index(paying[-1]) + 1]:
            if read and stage in self._replaying:
                obs, following = stage.observation(obs, ALL), stage.observation(following, ALL)
            if stage in paying:
                changed |= stage.reward(
                    steps | obs | {f"next_{n}": one for n, one in following.items()} | changed
                )
        columns = {name: np.zeros(valid.shape, np.float32) for name in changed}
        for name, values in changed.items():
            rows_of(columns[name])[valid.ravel()] = values
        return columns

    def _arrange(self, connectors: list[Connector]) -> None:
        stages: list[Stage] = []
        columns = self._input
        for connector in connectors:
            connector.seed, connector.actions = self._seed, self._actions
            stages.append(stage_for(connector, columns, self._slots))
            self._require_right_side(stages[-1])
            columns = stages[-1].columns
        cut = _cut(stages)
        self._stages = stages
        self._recording = [stage for stage in stages[:cut] if stage.does("observation")]
        self._replaying = [
            stage for stage in stages[cut:] if stage.does("observation") or stage.does("learn")
        ]
        self.stored: Columns = stages[cut - 1].columns if cut else dict(self._input)  # what `record` gives
        self.columns: Columns = columns  # what `replay` gives
        self.carries = any(stage.carries for stage in stages)

    def _require_right_side(self, stage: Stage) -> None:
        is_for_observations = any(map(is_observation, self._input))
        wrong = ("action",) if is_for_observations else ("observation", "reward", "learn")
        if any(map(stage.does, wrong)):
            here, there = ("connectors", "action_connectors")[:: 1 if is_for_observations else -1]
            raise InputError(f"The connector '{stage.name}' is listed in {here}, but belongs in {there}.")

    def _edit(self, connectors: list[Connector]) -> None:
        """Every connector is set up again, which must not cost it what it has learned."""
        before, learned = list(self), [(stage, stage.state()) for stage in self._stages]
        try:
            self._arrange(connectors)
        except Exception:
            self._arrange(before)
            raise
        finally:
            for stage, state in learned:
                if state:
                    stage.load(state)

    def _index(self, which: int | str) -> int:
        if isinstance(which, int):
            return which
        if which not in self.names:
            raise InputError(f"The pipeline {self} has no connector '{which}'.{suggest(which, self.names)}")
        return self.names.index(which)

    def _keyed(self) -> Iterator[tuple[str, Stage]]:
        names = self.names
        for index, stage in enumerate(self._stages):
            earlier = names[:index].count(stage.name)
            yield f"{stage.name}#{earlier + 1}" if earlier else stage.name, stage

    def _state_of(self, stages: list[Stage]) -> Arrays:
        state: Arrays = {}
        for key, stage in self._keyed():
            if stage in stages:
                state |= prefixed(key, stage.state())
        return state


def _connector(given: Connector | Entry) -> Connector:
    return given if isinstance(given, Connector) else registry.build(given)


def _cut(stages: list[Stage]) -> int:
    """How many stages run before a fragment stores the observation."""
    for index, stage in enumerate(stages):
        if stage.does("learn") or stage.pays_for_observations:
            cut = index if stage.does("learn") else index + 1
            reason = "learns. One connector cannot do both" if stage.does("learn") else "makes rewards"
            if late := next((one for one in stages[cut:] if one.carries), None):
                raise InputError(
                    f"The connector '{late.name}' carries state through an episode, so it must come before "
                    f"'{stage.name}', which {reason}."
                )
            return cut
    return len(stages)
