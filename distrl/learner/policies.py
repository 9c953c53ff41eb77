"""The training state of a run with several policies, or with self-play."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distrl.checkpoint.blocks import BlockFiles
from distrl.checkpoint.file import POOL, Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.policies import PolicySpec, policy_specs
from distrl.config.schema import Config
from distrl.core.episode_stats import RECENT_EPISODES
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.parameters import JoinedWeights, Parameters, Weights, prefixed, section
from distrl.core.spaces import Spaces
from distrl.learner.pool import OpponentPool
from distrl.learner.state import Metrics, RunState, TrainState


def needs_policies_state(config: Config) -> bool:
    return len(config.policies) > 1 or config.self_play


class PoliciesState(RunState):
    """A `TrainState` for each policy that is trained, the weights of the frozen ones, and the pool."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        hardware: Hardware,
        stored: Checkpoint | None,
        replay_files: Callable[[int], Sequence[BlockFiles]] | None = None,
    ) -> None:
        """A frozen policy has its weights from `stored`. `replay_files(n)` gives those of n policies."""
        super().__init__(config, spaces, stored)
        self._policies = policy_specs(config, spaces)
        trained = [one for one in self._policies if one.settings.is_trained]
        self.members: dict[str, TrainState] = {}
        for number, policy in enumerate(trained):
            own = stored and _own_part(stored, policy)
            blocks = replay_files(len(trained))[number].read if replay_files else lambda numbers, like: ()
            self.members[policy.name] = TrainState(policy.config, policy.spaces, hardware, own, blocks)
        self.replay_stores = [store for one in self.members.values() for store in one.replay_stores]
        self._frozen: dict[str, Parameters] = {}
        for policy in self._policies:
            if policy.settings.frozen and stored:
                part = stored.part(policy)
                self._frozen[policy.name] = Parameters(0, Weights.of(part.policy), part.statistics)
        self._returns = {one.name: _RecentReturns() for one in self._policies}
        self._pool: OpponentPool | None = None
        self._set_parameters()
        if config.self_play:
            self._pool = OpponentPool(config.opponents.size)
            if stored and (past := section(POOL, stored.learning)):
                with stored.as_file_error():
                    self._pool.load(past, self.parameters.weights)
            if not self._pool:
                self._pool.add(self.parameters)
            self._set_parameters()

    def prepare(self, batch: Fragment) -> Fragment:
        if not batch.policies:
            return next(iter(self.members.values())).prepare(batch)
        return replace(
            batch, policies={name: one.prepare(batch.policies[name]) for name, one in self.members.items()}
        )

    def update(self, batch: Fragment) -> Metrics:
        """Trains each policy on its own steps. Together they make the next version of `parameters`."""
        progress, updates, by_policy = self.progress, 0, {}
        self.is_consistent = False
        for name, member in self.members.items():
            member.progress.schedule_progress, before = progress.schedule_progress, member.progress.updates
            by_policy[name] = member.update(batch.policies.get(name, batch)).data
            updates = max(updates, member.progress.updates - before)
        every, steps_before = self._config.opponents.every, progress.env_steps
        progress.add(batch, self._config.steps, updates)
        metrics = _combined(by_policy) if batch.policies else next(iter(by_policy.values()))
        if "returns" in batch.tallies:
            self._note_returns(batch.tallies["returns"].sum(0).tolist())
        if self._pool is not None:
            self._pool.add_results(batch.tallies["matches"])
            progress.rating = self._pool.rating()
            if (score := self._pool.score) is not None:
                metrics["pool_score"] = score
            if progress.env_steps // every > steps_before // every:
                self._set_parameters()
                self._pool.add(self.parameters)
            metrics["pool_size"] = len(self._pool)
        self._set_parameters()
        self.is_consistent = True
        return Metrics(metrics)

    def policy_at(self, progress: Progress, parameters: Parameters) -> Checkpoint:
        weights = parameters.weights
        policy, statistics, critic = weights.named(), parameters.statistics, weights.critic()
        return Checkpoint(self._config, self.spaces, progress, policy, statistics, {}, critic=critic)

    def snapshot(self) -> Checkpoint:
        parts = {name: member.snapshot() for name, member in self.members.items()}
        whole = replace(self.policy_snapshot(), critic={})
        learning = whole.with_parts(self._policies, parts).learning
        return replace(whole, learning=learning | (prefixed(POOL, self._pool.state()) if self._pool else {}))

    def close(self) -> None:
        for member in self.members.values():
            member.close()

    def _note_returns(self, totals: list[list[float]]) -> None:
        means = dict(self.progress.mean_return_by_policy)
        for (name, recent), (total, episodes) in zip(self._returns.items(), totals, strict=True):
            if episodes:
                means[name] = recent.add(total, episodes)
        self.progress.mean_return_by_policy = means

    def _set_parameters(self) -> None:
        prefixes = {one.name: one.prefix for one in self._policies}
        own = {name: member.parameters for name, member in self.members.items()}
        parts = {prefixes[name]: one for name, one in (own | self._frozen).items()}
        weights = JoinedWeights({prefix: one.weights for prefix, one in parts.items()})
        weights.critic = lambda: {
            prefixes[name] + key: array
            for name, one in own.items()
            for key, array in self.members[name].parts.algorithm.critic_state(one.weights.critic()).items()
        }
        statistics = {
            head + key: array for head, one in parts.items() for key, array in one.statistics.items()
        }
        opponents = self._pool.opponents() if self._pool else ()
        self.parameters = Parameters(self.progress.version, weights, statistics, opponents)


class _RecentReturns:
    """The mean return of the newest batches that together have `RECENT_EPISODES`."""

    def __init__(self) -> None:
        self._batches: deque[tuple[float, float]] = deque()

    def add(self, total: float, episodes: float) -> float:
        self._batches.append((total, episodes))
        while sum(count for _, count in self._batches) - self._batches[0][1] >= RECENT_EPISODES:
            self._batches.popleft()
        totals, counts = zip(*self._batches, strict=True)
        return float(sum(totals) / sum(counts))


def _own_part(stored: Checkpoint, policy: PolicySpec) -> Checkpoint:
    """With counters of its own, since each policy's state advances them."""
    return replace(stored.part(policy).without_pool(), progress=stored.progress.model_copy())


def _combined(by_policy: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each metric's mean over the policies, and each policy's own. They stay on their device."""
    values, metrics = defaultdict(list), {}
    for policy, own in by_policy.items():
        for name, value in own.items():
            values[name].append(value)
            if "/" not in name:
                metrics[f"{name}_by_policy/{policy}"] = value
    return metrics | {name: sum(each[1:], each[0]) / len(each) for name, each in values.items()}
