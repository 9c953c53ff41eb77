"""Brings the other ranks' shares of the replay to rank 0 while it saves, one block at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from distrl.checkpoint.file import Checkpoint, share_states, with_shares
from distrl.core.interfaces import ReplayStore
from distrl.core.ranks import RankLost, Ranks
from distrl.core.specs import Arrays
from distrl.learner.state import RunState

_DONE, _STATES = -1, -2  # what rank 0 can ask for, apart from a block of some rank


class RemoteShare:
    """Rank 0's stand-in for another rank's `ReplayStore`."""

    def __init__(self, rank: int, capacity: int, fetch: Callable[[int, int], dict[int, Arrays]]) -> None:
        self.unsaved: set[int] = set()
        self.capacity, self.held = capacity, range(0)
        self._rank, self._fetch = rank, fetch

    def numbers(self) -> range:
        return self.held

    def block(self, number: int) -> Arrays:
        """Empty if the rank has overwritten it, or cannot be asked any more."""
        return self._fetch(self._rank, number).get(self._rank, {})

    def restore(self, blocks: Iterable[Arrays]) -> None:
        raise NotImplementedError("each rank restores its own share")


class ReplayShares:
    """Rank 0 can ask the others only inside `serving`. Elsewhere, their shares stay as last saved."""

    def __init__(self, ranks: Ranks, state: RunState) -> None:
        self._ranks, self._state = ranks, state
        own = state.replay_stores  # one for each policy, of which a run with several ranks has only one
        self._remote = (
            [RemoteShare(n, own[0].capacity, self._ask) for n in range(1, ranks.size)] if own else []
        )
        self.stores: list[ReplayStore] = [*own, *self._remote]
        self._states: list[Arrays] = []  # of the other ranks, as last heard
        self._is_served, self._is_first_save = False, True
        self._lost: RankLost | None = None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks enter together. The others answer rank 0 until it leaves, and only then go in."""
        if not self._remote:
            yield
        elif self._ranks.rank:
            while (request := self._ranks.gather_ints(0, 0)[0])[0] != _DONE:
                self._ranks.exchange(self._answer(*request))
            yield
        else:
            self._is_served = True
            try:
                yield
            finally:
                self._is_served = self._is_first_save = False
            if self._lost:
                raise self._lost
            self._ranks.gather_ints(_DONE, 0)

    def completed(self, own: Checkpoint) -> Checkpoint:
        """Rank 0's checkpoint, with the positions and priorities of the other shares."""
        if not self._remote:
            return own
        if answers := self._ask(_STATES, 0):
            for share, answer in zip(self._remote, answers.values(), strict=True):
                share.held = range(*answer.pop("numbers").tolist())
                share.unsaved.update(answer.pop("unsaved").tolist())
            self._states = list(answers.values())
        return replace(own, learning=with_shares(own.learning, [*share_states(own.learning), *self._states]))

    def _ask(self, subject: int, number: int) -> dict[int, Arrays]:
        """If a rank is lost, the save goes on with what rank 0 has."""
        if self._is_served and not self._lost:
            try:
                self._ranks.gather_ints(subject, number)
                return self._ranks.exchange({})
            except RankLost as error:
                if self._is_first_save:  # it has nothing new, and may replace all files of another division
                    raise
                self._lost = error
        return {}

    def _answer(self, subject: int, number: int) -> dict[int, Arrays]:
        store = self.stores[0]
        if subject != _STATES:
            is_held = subject == self._ranks.rank and number in store.numbers()
            return {0: store.block(number)} if is_held else {}
        numbers, unsaved = store.numbers(), np.array(sorted(store.unsaved), np.int64)
        store.unsaved.clear()
        blocks = {"numbers": np.array([numbers.start, numbers.stop]), "unsaved": unsaved}
        return {0: share_states(self._state.snapshot().learning)[0] | blocks}
