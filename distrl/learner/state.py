"""What the learner learns: an algorithm's learning half, and the connector statistics that go with it."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config
from distrl.connectors.inputs import InputBuilder
from distrl.core.errors import RunError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import UPDATES, Hardware
from distrl.core.parameters import Parameters, Weights, prefixed, section
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays, signal_column
from distrl.core.warm_start import require_same_shapes
from distrl.learner.metrics import Metrics


class Diverged(RunError):
    """The weights are no longer fit to be saved."""


class TrainState:
    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        hardware: Hardware,
        stored: Checkpoint | None,
        blocks: Callable[[range, Arrays], Iterable[Arrays]] = lambda numbers, like: (),
    ) -> None:
        """`blocks` reads the part of the archive that goes with `stored`, given a block's form."""
        self.progress = stored.progress if stored else Progress()
        self._config = config
        self._spaces, self._ranks = spaces, hardware.ranks
        self.is_whole = True  # false in the middle of an update, and after one that failed
        self.is_ranked_by_return = not spaces.is_game  # against itself, a return says nothing of strength
        self.parts = parts = AgentSpec(config, spaces, 1)
        self._learning = parts.algorithm.learning(
            config.seed, InputBuilder(parts.views, parts.connectors), hardware
        )
        self.archive, self.prepare = self._learning.archive, self._learning.prepare
        if stored:
            with stored.blamed():
                parts.connectors.load(section("connectors", stored.learning))
                parts.load_statistics(stored.statistics)
                self._learning.load(stored.learning)
            if self.archive:
                self.archive.restore(blocks(self.archive.numbers(), self.archive.block(-1)))
        self._publish(self._learning.weights())

    def inherit(self, old: Checkpoint) -> None:
        """Take another run's networks and statistics, before the first update. May raise `Misfit`."""
        parts, statistics = self.parts, self.parameters.statistics
        require_same_shapes(old.policy, self.parameters.weights.named())
        shared = statistics.keys() & old.statistics.keys()  # a connector may have no state at first
        require_same_shapes(*({name: one[name] for name in shared} for one in (old.statistics, statistics)))
        with old.blamed():
            parts.connectors.load(section("connectors", old.learning))
            parts.load_statistics(old.statistics)
            self._learning.inherit(old.learning)
        self._publish(self._learning.weights())

    def update(self, batch: Fragment) -> Metrics:
        """Statistics move after the update, so that it sees what an up-to-date actor saw.

        The first batch is the exception: before it there are none, and raw values may have any scale. A run
        that starts from another has that one's.

        From a device that works on after this returns, nothing is read. `PendingUpdates` checks it later.
        """
        connectors = self.parts.connectors
        lacks_statistics = self.progress.version == 0 and not self._config.init_from
        self.is_whole = False
        if lacks_statistics:
            self.parts.learn(batch)
        batch = batch.with_rewards(connectors.rewards(batch))
        with np.errstate(all="ignore"):  # what matters of it is named below
            figures = dict(self._learning.update(batch, self.progress.schedule_progress))
            updates = int(float(figures.pop(UPDATES, 1)))
            metrics = Metrics({**figures, **self._signal_means(batch)})
        weights = self._learning.weights()
        if weights.is_ready:
            require_finite(self.progress, metrics, weights.is_finite)
        if not lacks_statistics:
            self.parts.learn(batch)
        if self._ranks.size > 1:  # a connector may draw at random, or round differently on another host
            state = self._ranks.from_first(connectors.state)
            if self._ranks.rank:
                connectors.load(state)
        self.progress.add(batch, self._config.steps, updates)
        self._publish(weights)
        self.is_whole = True
        return metrics

    def fail_at(self, before: Progress) -> None:
        """The update that began at `before` has proved bad, so it and those after it do not count."""
        self.is_whole = False
        for name, value in before:
            setattr(self.progress, name, value)

    def policy_snapshot(self) -> Checkpoint:
        return self.policy_at(self.progress.model_copy(), self.parameters)

    def policy_at(self, progress: Progress, parameters: Parameters) -> Checkpoint:
        policy, statistics = parameters.weights.named(), parameters.statistics
        return Checkpoint(self._config, self._spaces, progress, policy, statistics, {})

    def snapshot(self) -> Checkpoint:
        policy = self.policy_snapshot()
        rest = {
            name: one for name, one in self.parts.connectors.state().items() if name not in policy.statistics
        }
        return replace(policy, learning=self._learning.state() | prefixed("connectors", rest))

    def close(self) -> None:
        self._learning.close()

    def _publish(self, weights: Weights) -> None:
        self.parameters = Parameters(self.progress.version, weights, self.parts.statistics())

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
