"""Writes a run's checkpoints, recording and summary, at its start, as it trains and at its end."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from distrl.agent.data_digest import DataFiles
from distrl.agent.provenance import sources_digest
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.saver import Saver, SpaceWaiter
from distrl.config.schema import Config
from distrl.learner.distributed.saving import ReplayShares
from distrl.learner.episode_writer import EpisodeWriter
from distrl.learner.evaluator import is_evaluated
from distrl.learner.state import PendingUpdates, RunState
from distrl.ope.background import BackgroundOPE, check_ope_dataset

_FULL_DISK_SECONDS = 60.0  # that the last writes wait for space


class RunWriter:
    """What rank 0 writes to the run's directory, apart from the metrics. It begins with a checkpoint."""

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        state: RunState,
        shares: ReplayShares,
        pending: PendingUpdates,
        data: DataFiles,
        resources: ExitStack,
        is_signalled: Callable[[], bool],
    ) -> None:
        self.directory, self._state, self._pending, self._data = directory, state, pending, data
        self._shares, self._keep_every, self._seen_steps = shares, config.keep_every, state.progress.env_steps
        # The other ranks wait for rank 0 no longer than `stall_seconds`.
        self._waiter = SpaceWaiter(min(_FULL_DISK_SECONDS, config.stall_seconds / 2), is_signalled)
        check_ope_dataset(state.policy_snapshot())
        directory.recover()
        enter = resources.enter_context
        self.episodes = (
            enter(closing(EpisodeWriter(config, AgentSpec(config, state.spaces, 1), directory)))
            if config.record
            else None
        )
        self.ope = enter(closing(BackgroundOPE(directory.ope_input)))
        interval, evaluates = config.checkpoint_seconds, is_evaluated(config, state.progress)
        self.saver = Saver(directory, interval, self._snapshot, shares.stores, self.ope.submit, evaluates)
        enter(closing(self.saver))
        self.saver.note_calls(state.progress.calls.count)
        pending.on_checked = self.saver.note_update
        self.saver.save()  # before any actor has its seeds, so that no later start uses the same ones
        self._write_code_digest()
        directory.begin(config)

    def save_if_due(self) -> None:
        """Call it after each update, so that a kept checkpoint is of the one that passed its multiple."""
        before, self._seen_steps = self._seen_steps, self._state.progress.env_steps
        if (every := self._keep_every) and self._seen_steps // every > before // every:
            self.saver.keep(self._pending.snapshot())
        self.saver.save_if_due()

    def save_last(self) -> None:
        """After an update that failed, only the best policy from before it is saved."""
        if self._state.is_consistent:
            self.saver.save(self._waiter.should_retry)
        else:
            self._waiter.until_written(lambda: self.saver.save_best(self._state.progress.version))

    def save_if_data_changed(self) -> None:
        if self._state.is_consistent and self._data.digests() != self._state.progress.data_digests:
            self.save_last()

    def write_summary(self, summary: dict[str, Any]) -> None:
        if self.directory.is_lost():
            self.save_last()
        if self._state.is_consistent:
            self._waiter.until_written(self._write_code_digest)
        self._waiter.until_written(lambda: self.directory.end(summary | self.ope.final))

    def _snapshot(self) -> Checkpoint:
        self._state.progress.data_digests = self._data.digests()
        return self._shares.completed(self._pending.snapshot())

    def _write_code_digest(self) -> None:
        self.directory.write_code_digest(sources_digest(self._state.progress))
