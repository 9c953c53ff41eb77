"""The state that training changes, and the checks that keep NaN and infinity out of it."""

import functools
import math
from abc import ABC, abstractmethod
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, SupportsFloat, cast

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.connectors.inputs import InputBuilder
from distrl.connectors.normalize import Normalize
from distrl.core.demonstrations import Cloned, CloningProtocol, MixingProtocol
from distrl.core.errors import RunError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import UPDATES, Hardware, ReplayStore
from distrl.core.parameters import Parameters, Weights, prefixed, require_same_shapes, section
from distrl.core.rank_batches import outcomes, with_outcomes
from distrl.core.ranks import ALONE
from distrl.core.rewards import adds_to_confirm
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays, signal_column
from distrl.telemetry.catalog import MetricValues
from distrl.telemetry.stopwatch import Stopwatch

# The normaliser counts demonstrations as at least so many steps, so that the first batches do not shift the
# clone's inputs.
_DEMONSTRATED_STEPS = 100_000


class Diverged(RunError):
    """An update gave NaN or infinity, so the state must not be saved."""


class Metrics(UserDict[str, Any]):
    """An update's metrics, which stay on their device until one of them is read."""

    def __init__(self, values: Mapping[str, SupportsFloat]) -> None:
        self.data = dict(values)
        self._on_device = [name for name, value in values.items() if not getattr(value, "is_cpu", True)]

    def __getitem__(self, name: str) -> float:
        if name in self._on_device:
            read_together([self])
        return float(self.data[name])


def read_together(updates: Sequence[Metrics]) -> None:
    """Reads the metrics of all these updates with one copy from the device."""
    if not (unread := [(metrics.data, name) for metrics in updates for name in metrics._on_device]):
        return
    import torch  # a learner starts its actors before this slow import

    numbers = torch.stack([values[name].float() for values, name in unread]).cpu().tolist()
    for (values, name), number in zip(unread, numbers, strict=True):
        values[name] = number
    for metrics in updates:
        metrics._on_device = []


class RunState(ABC):
    """What the learner's loop trains, publishes and saves."""

    parameters: Parameters
    replay_stores: Sequence[ReplayStore]
    is_sharded = True  # if not, every rank must be given the whole batch

    def __init__(self, config: Config, spaces: Spaces, stored: Checkpoint | None) -> None:
        self._config, self.spaces = config, spaces
        self.progress = progress = stored.progress if stored else Progress()
        progress.mean_return_by_policy = {
            name: progress.mean_return_by_policy.get(name) for name in config.policies
        }
        self.is_consistent = True  # false in the middle of an update, and after one that failed
        # Against itself, a return says nothing of strength.
        self.is_ranked_by_return = not (config.self_play or (spaces.is_game and len(config.policies) < 2))

    @abstractmethod
    def prepare(self, batch: Fragment) -> Fragment:
        """Starts copying a batch to the device. Another thread may call this during `update`."""

    @abstractmethod
    def update(self, batch: Fragment) -> Metrics:
        """Trains on a batch of `[time, env, ...]` arrays, and makes the next version of `parameters`."""

    @abstractmethod
    def policy_at(self, progress: Progress, parameters: Parameters) -> Checkpoint: ...

    @abstractmethod
    def snapshot(self) -> Checkpoint: ...

    @abstractmethod
    def close(self) -> None: ...

    def policy_snapshot(self) -> Checkpoint:
        """A checkpoint with only what acting and `Policy.value` need."""
        return self.policy_at(self.progress.model_copy(), self.parameters)

    def fail_at(self, before: Progress) -> None:
        """Rewinds the progress to `before`, where an update began that has turned out not to be finite."""
        self.is_consistent = False
        for name, value in before:
            setattr(self.progress, name, value)


class TrainState(RunState):
    """One policy's learning half and its connectors' statistics."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        hardware: Hardware,
        stored: Checkpoint | None,
        blocks: Callable[[range, Arrays], Iterable[Arrays]] = lambda numbers, like: (),
        own_state: Callable[[Arrays, ReplayStore], Arrays] = lambda learning, store: learning,
    ) -> None:
        """`blocks` reads the replay blocks that go with `stored`, given their numbers and an example.

        Before that, `own_state` picks the part of `stored.learning` for this rank's share of the replay.
        """
        super().__init__(config, spaces, stored)
        self._ranks = hardware.ranks
        self.parts = parts = AgentSpec(config, spaces, 1)
        self._learning = parts.algorithm.learning(
            config.seed, InputBuilder(parts.views, parts.connectors), hardware
        )
        self.replay_store, self.is_sharded = self._learning.replay_store, self._learning.is_sharded
        self.replay_stores = [self.replay_store] if self.replay_store else []
        self._data_ranks = hardware.ranks if self.is_sharded else ALONE  # whose batches make up the whole
        for moments in parts.running_moments:
            moments.ranks = self._data_ranks
        # Any connector but `normalize` learns something else on each rank.
        self._shares_connectors = hardware.ranks.size > 1 and any(
            one.does("state") and type(one.connector) is not Normalize for one in parts.connectors.stages
        )
        if stored:
            store = self.replay_store
            with stored.as_file_error():
                parts.connectors.load(section("connectors", stored.learning))
                parts.load_statistics(stored.statistics)
                self._learning.load(own_state(stored.learning, store) if store else stored.learning)
            if store:
                store.restore(blocks(store.numbers(), store.block(-1)))
        self._set_parameters(self._learning.weights())

    def inherit(self, old: Checkpoint) -> None:
        """Takes another run's networks and statistics, before the first update. May raise `ShapeMismatch`."""
        parts, statistics = self.parts, self.parameters.statistics
        require_same_shapes(old.policy, self.parameters.weights.named())
        shared = statistics.keys() & old.statistics.keys()  # a connector may have no state at first
        require_same_shapes(*({name: one[name] for name in shared} for one in (old.statistics, statistics)))
        with old.as_file_error():
            parts.connectors.load(section("connectors", old.learning))
            parts.load_statistics(old.statistics)
            self._learning.inherit(old.learning)
        self._set_parameters(self._learning.weights())

    def adopt_demonstrations(self, demonstrations: Fragment) -> Fragment:
        """Returns them with the rewards to train on. A new run takes its first statistics from them."""
        parts = self.parts
        if self._lacks_statistics:
            parts.connectors.learn(demonstrations)
            for _ in range(adds_to_confirm(demonstrations.steps)):
                parts.learn_view_scales(demonstrations)
            for moments in parts.running_moments:
                moments.count = max(moments.count, _DEMONSTRATED_STEPS)
            self._set_parameters(self._learning.weights())
        copy = AgentSpec(self._config, self.spaces, 1).connectors  # some learn as they make rewards
        copy.load(parts.connectors.state())
        return demonstrations.with_rewards(copy.rewards(demonstrations))

    def mix_in(self, demonstrations: Fragment) -> None:
        cast(MixingProtocol, self._learning).mix_in(demonstrations, self._config.demonstration_share)

    def clone(self, demonstrations: Fragment, updates: int) -> Iterator[Cloned]:
        """The clone is version 1 of the policy. If the caller gives up, the run stays at version 0."""
        yield from cast(CloningProtocol, self._learning).clone(demonstrations, updates)
        if not (weights := self._learning.weights()).is_finite:
            raise Diverged(
                "Cloning gave NaN or infinity. Nothing of it was saved. Normalise the observations."
            )
        self.progress.updates, self.progress.version = updates, 1
        self._set_parameters(weights)

    def prepare(self, batch: Fragment) -> Fragment:
        return self._learning.prepare(batch)

    def update(self, batch: Fragment) -> Metrics:
        """The connectors' statistics change after the update, so that it sees what an up-to-date actor saw. A
        new run's first batch is the exception, because raw values may have any scale.

        With several ranks, all call this together, each with its share of the batch.

        This reads nothing from a device that is still working. `PendingUpdates` checks the results later.
        """
        connectors = self.parts.connectors
        lacks_statistics = self._lacks_statistics and not self._config.demonstrations
        self.parts.goal_env.follow(self.progress.calls)
        self.is_consistent = False
        if lacks_statistics:
            self._learn_statistics(with_outcomes(batch, self._data_ranks))
        batch = with_outcomes(batch.with_rewards(self._changed_rewards(batch)), self._data_ranks)
        whole = outcomes(batch)
        with np.errstate(all="ignore"):  # `require_finite` gives a clearer message
            values = dict(self._learning.update(batch, self.progress.schedule_progress))
            updates = int(float(values.pop(UPDATES, 1)))
            metrics = Metrics({**values, **self._signal_means(whole)})
        weights = self._learning.weights()
        if weights.is_ready:
            require_finite(self.progress, metrics, weights.is_finite)
        if not lacks_statistics:
            self._learn_statistics(batch)
        if self._shares_connectors:
            state = self._ranks.from_rank_zero(connectors.state)
            if self._ranks.rank:
                connectors.load(state)
        self.progress.add(whole, self._config.steps, updates)
        self._set_parameters(weights)
        self.is_consistent = True
        return metrics

    def policy_at(self, progress: Progress, parameters: Parameters) -> Checkpoint:
        policy, statistics = parameters.weights.named(), parameters.statistics
        critic = self.parts.algorithm.critic_state(parameters.weights.critic())
        return Checkpoint(self._config, self.spaces, progress, policy, statistics, {}, critic=critic)

    def snapshot(self) -> Checkpoint:
        policy = self.policy_snapshot()
        rest = {
            name: one for name, one in self.parts.connectors.state().items() if name not in policy.statistics
        }
        return replace(policy, learning=self._learning.state() | prefixed("connectors", rest), critic={})

    def close(self) -> None:
        self._learning.close()

    @property
    def _lacks_statistics(self) -> bool:
        return self.progress.version == 0 and not self._config.init_from

    def _set_parameters(self, weights: Weights) -> None:
        self.parameters = Parameters(self.progress.version, weights, self.parts.statistics())

    def _changed_rewards(self, batch: Fragment) -> Arrays:
        if batch.steps:
            return self.parts.connectors.rewards(batch)
        lacking = (name for name in map(signal_column, self.parts.signals) if name not in batch.arrays)
        return dict.fromkeys(lacking, np.zeros_like(batch["reward"]))  # connectors make none for no steps

    def _learn_statistics(self, batch: Fragment) -> None:
        parts = self.parts
        if (whole := outcomes(batch)) is batch:
            parts.learn(batch)
            return
        parts.connectors.learn(batch)
        if not batch.steps:  # the connectors were not called, and the other ranks' wait for them
            for moments in parts.running_moments:
                moments.add(np.zeros(0))
            parts.connectors.load(parts.connectors.state())
        parts.learn_view_scales(whole)

    def _signal_means(self, batch: Fragment) -> dict[str, float]:
        if len(self.parts.signals) == 1 or not batch.steps:
            return {}
        return {
            f"signal_reward/{name}": float(batch[signal_column(name)][batch["valid"]].mean())
            for name in self.parts.signals
        }


def require_finite(before: Progress, metrics: Mapping[str, float], has_finite_weights: bool) -> None:
    broken = [name for name, value in metrics.items() if not math.isfinite(value)]
    if not has_finite_weights:
        broken.append("the weights")
    if broken:
        raise Diverged(
            f"Update {before.updates + 1} gave NaN or infinity in {', '.join(broken)}. Nothing of it was "
            "saved. Lower the learning rate, or normalise the observations."
        )


class _UnreadUpdate(NamedTuple):
    before: Progress
    metrics: Metrics
    lag: float


class PendingUpdates:
    """Updates that a device may still be working on. Their weights and metrics are checked in order."""

    def __init__(self, state: RunState) -> None:
        self.stopwatch = Stopwatch("wait", "update", "publish", "report")
        self.latest: MetricValues = {}  # the last value of each metric that has been read
        self.on_checked: Callable[[Progress, Callable[[], Checkpoint] | None], None] = lambda *_: None
        self._state = state
        self._reached = state.progress.model_copy()
        self._running: deque[tuple[Progress, Parameters]] = deque()
        self._unread: list[_UnreadUpdate] = []

    def add(self, metrics: Metrics, lag: float) -> None:
        """Queues the update that the state has just made."""
        before, self._reached = self._reached, self._state.progress.model_copy()
        self._running.append((self._reached, parameters := self._state.parameters))
        if parameters.weights.is_ready and not self._unread:  # the update has checked itself
            self.latest |= {**metrics, "policy_lag": lag}
        else:
            self._unread.append(_UnreadUpdate(before, metrics, lag))

    def check(self, running: int) -> None:
        """Checks the weights of all updates but the last `running`, and passes each to `on_checked`."""
        while len(self._running) > running:
            reached, parameters = self._running[0]
            if not _is_finite(parameters):
                self.read()  # raises, and names the metrics too
            self._running.popleft()
            policy = functools.partial(self._state.policy_at, reached, parameters)
            self.on_checked(reached, policy if self._state.is_ranked_by_return else None)

    def read(self) -> None:
        """Waits for the device, and raises `Diverged` for the first update that gave NaN or infinity."""
        unread, self._unread = self._unread, []
        if not (unread and self._state.is_consistent):
            return
        self.stopwatch.lap("report")
        broken = [parameters.version for _, parameters in self._running if not _is_finite(parameters)]
        read_together([update.metrics for update in unread])
        self.stopwatch.lap("update")
        for before, metrics, lag in unread:
            try:
                require_finite(before, metrics, before.version + 1 not in broken)
            except Diverged:
                self._running.clear()
                self._state.fail_at(before)
                raise
            self.latest |= {**metrics, "policy_lag": lag}

    def check_all(self) -> None:
        """Call it before a snapshot, so that nothing unchecked is saved or evaluated."""
        self.read()
        self.check(0)

    def snapshot(self) -> Checkpoint:
        self.check_all()
        return self._state.snapshot()


def _is_finite(parameters: Parameters) -> bool:
    return parameters.weights.is_ready or parameters.weights.is_finite
