"""AlphaZero's learning half: adds each fragment to the replay buffer, and makes the updates that are due."""

from dataclasses import replace
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.alphazero.acting import SO_FAR_CLIP, is_bounded
from distrl.algorithms.alphazero.loss import alphazero_losses
from distrl.algorithms.alphazero.network import PolicyValue
from distrl.algorithms.alphazero.planner import SO_FAR
from distrl.algorithms.alphazero.ranking import Ranking
from distrl.algorithms.alphazero.replay import POLICY, SearchReplay
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.compute.device import convolution_dtype, seeded
from distrl.compute.flat import DownloadedWeights
from distrl.compute.optimizer import Trainer
from distrl.compute.transfer import Uploader
from distrl.core.errors import InputError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import UPDATES, Hardware, Task
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.moments import Moments
from distrl.core.parameters import ShapeMismatch, Weights, prefixed, section, with_networks_of
from distrl.core.rank_batches import outcomes
from distrl.core.rewards import RewardScale, load_scales, scales_state
from distrl.core.search import JointActions
from distrl.core.specs import Array, Arrays
from distrl.replay.buffer import HOST
from distrl.replay.inputs import ReplayInputs, on_device
from distrl.replay.rate_limiter import RateLimiter, require_replay_size

_MAX_FIRST_EPISODE = 4000  # steps, with ranked rewards
_OUTLIER_FACTOR = 10.0  # a first reward that is this many times the later ones was an outlier
_METRICS = ("total_loss", "policy_loss", "value_loss", "entropy", "auxiliary_loss", "gradient_norm")
_VALUE_MARGIN = 10.0  # a search value may exceed the usual values by this many reward limits


class AlphaZeroLearning:
    is_sharded = True

    def __init__(
        self,
        settings: AlphaZeroSettings,
        task: Task,
        seed: int,
        builder: InputBuilderProtocol,
        hardware: Hardware,
    ) -> None:
        self._settings, self._seed, self._should_stop = settings, seed, hardware.should_stop
        self._device = device = torch.device(hardware.device)
        self._upload, self._is_bounded = Uploader(device), is_bounded(settings, task)
        actions, gamma = JointActions(task.actions).count, task.signals["env"].gamma
        assert gamma is not None
        self._ranks = ranks = hardware.ranks
        length = settings.rollout_length
        require_replay_size("alphazero", settings.replay_size, length, task.envs_per_actor, ranks.size)
        self._buffer = SearchReplay(settings, actions, gamma, builder, hardware)
        self.replay_store = self._buffer.replay_store
        self._build_inputs = ReplayInputs(self._buffer, builder, self._upload, acting_only=False)
        self._names = (*builder.plain, SO_FAR)
        self._ranking = Ranking(settings.ranked_rewards) if settings.ranked_rewards else None
        self._symmetries = [
            self._upload(np.array([getattr(one, part) for one in task.symmetries]))
            for part in (("observation", "action") if task.symmetries else ())
        ]
        with seeded(seed, device):
            dtype = convolution_dtype(hardware.precision, device)
            self._network = PolicyValue(task, actions, self._is_bounded, dtype).to(device)
        self._shard = ranks.shard(settings.batch_size, "alphazero.batch_size")
        self._trainer = Trainer(
            self._network, self._loss, (), settings.max_grad_norm, hardware.compile, self._shard
        )
        batch_bytes = settings.batch_size * self._buffer.row_bytes
        self._rate_limiter = RateLimiter(settings.updates_per_step, settings.warmup_steps, batch_bytes)
        self._moments = Moments((3,), ranks)  # of value targets, and of the two columns of SO_FAR
        self._scales = {} if task.is_game else {"reward": RewardScale()}
        self._batches, self._progress = 0, 0.0

    def prepare(self, batch: Fragment) -> Fragment:
        return self._buffer.prepare(batch)

    def update(self, batch: Fragment, progress: float) -> dict[str, SupportsFloat]:
        settings, buffer = self._settings, self._buffer
        self._batches, self._progress = self._batches + 1, progress
        # Seeded by the batch count, so that a checkpoint need not store a generator.
        rng = np.random.default_rng([self._seed, self._batches, self._ranks.rank])
        if self._scales:
            batch = self._clip_outliers(batch)
        if self._ranking:
            self._ranking.add(outcomes(batch)["episode_return"])
            ranks = np.zeros_like(batch["reward"])
            ranks[batch.done] = self._ranking.rank(batch["episode_return"], rng)
            batch = batch.with_rewards({"reward": ranks})
            if not self._ranking.episodes and batch[SO_FAR][..., 0].max() >= _MAX_FIRST_EPISODE:
                raise InputError(
                    f"No episode has ended within {_MAX_FIRST_EPISODE:,} steps, and ranked rewards are "
                    "given only at an end. Give the environment a shorter time limit with "
                    "env_args.max_episode_steps, or turn them off."
                )
        before = buffer.steps
        if batch[POLICY].any():  # priming episodes have no policy to train on
            buffer.add(batch)
        counts = buffer.steps - before, buffer.steps, buffer.size, not buffer.steps
        new_steps, steps, size, empty_buffers = self._ranks.totals(*counts)
        self._rate_limiter.add_steps(new_steps, steps)
        self._trainer.learning_rate.fill_(settings.learning_rate.at(progress))
        totals, updates = torch.zeros(len(_METRICS), device=self._device), 0
        with seeded(int(rng.integers(2**63)), self._device):
            while not empty_buffers and (count := self._rate_limiter.due()) and not self._should_stop():
                batches = (one.unflatten(0, (count, -1)) for one in self._draw(rng, count))
                totals += self._trainer.step.each(*batches).sum(0)
                self._rate_limiter.record_updates(count)
                updates += count
        if updates:
            self._trainer.realign()
        return self._metrics(totals, updates, size)

    def weights(self) -> Weights:
        mean, std, scale = self._scaling()
        scalars = {
            "value_moments": [mean[0], std[0]],
            "so_far_scaling": [mean[1:], scale[1:]],
            "temperature": self._settings.temperature.at(self._progress),
            "ranked_threshold": self._ranking.threshold if self._ranking else 0.0,
            "priming": float(bool(self._ranking and self._ranking.is_priming)),
        }
        tensors = self._upload.arrays({name: np.array(one, np.float32) for name, one in scalars.items()})
        return DownloadedWeights(self._trainer.parameters.tensors() | tensors)

    def state(self) -> Arrays:
        buffer = self._buffer
        return {
            **self._trainer.state(),
            **prefixed("moments", self._moments.state()),
            **prefixed("ranking", self._ranking.state() if self._ranking else {}),
            **scales_state(self._scales),
            "counts": np.array([buffer.tail, buffer.head, buffer.steps, self._batches]),
            "shares": np.array([self._rate_limiter.pending, self._progress]),
        }

    def load(self, state: Arrays) -> None:
        self._trainer.load(state)
        load_scales(self._scales, state)
        self._load_value_scale(state)
        buffer = self._buffer
        buffer.first, buffer.head, buffer.steps, self._batches = state["counts"].tolist()
        self._rate_limiter.pending, self._progress = state["shares"].tolist()

    def inherit(self, state: Arrays) -> None:
        if bool(section("ranking", state)) != bool(self._ranking):
            raise ShapeMismatch("only one of the two ranks its rewards")
        self._trainer.load(with_networks_of(state, self._trainer.state()))
        self._load_value_scale(state)

    def close(self) -> None:
        self._trainer.step.close()

    def _load_value_scale(self, state: Arrays) -> None:
        """The critic's outputs are standardised by the moments, or are ranks among the recent returns."""
        self._moments.load(section("moments", state))
        if self._ranking:
            self._ranking.load(section("ranking", state))

    def _clip_outliers(self, batch: Fragment) -> Fragment:
        """Keeps a reward outlier out of the replay, where it would set the critic's scale for good.

        Returns so far and search values are clipped too, since they are sums of real or simulated rewards.
        """
        scale, whole = self._scales["reward"], outcomes(batch)
        before = scale.size
        scale.add(whole["reward"][whole["valid"]])
        if before > _OUTLIER_FACTOR * scale.size:  # the very first reward was the outlier
            self._buffer.clip(scale.limit, values=not self._is_bounded)
            self._moments = Moments((3,), self._ranks)
        limit, moments = scale.limit * bool(scale.size), self._moments
        spread = SO_FAR_CLIP * np.sqrt(moments.variance) * bool(moments.count)
        max_value, _, max_return = np.abs(moments.mean) + spread + _VALUE_MARGIN * limit
        so_far = batch[SO_FAR].copy()
        steps, returns = so_far[..., 0].astype(float), so_far[..., 1]
        bound = np.minimum(steps * scale.size + limit, max_return if moments.count else np.inf)
        so_far[..., 1] = returns.clip(-bound, bound)
        arrays = {SO_FAR: so_far}
        if not self._is_bounded:
            for name, bound in (("reward", limit), ("search_value", max_value)):
                arrays[name] = batch[name].astype(float).clip(-bound, bound).astype(np.float32)
        return replace(batch, arrays=batch.arrays | arrays)

    def _scaling(self) -> tuple[Array, Array, Array]:
        """Means, standard deviations and their inverses. Where nothing has varied yet, the last two are 0."""
        mean, std = self._moments.mean, np.sqrt(self._moments.variance * bool(self._moments.count))
        varies = std > np.maximum(1e-7 * np.abs(mean), 1e-30)
        return mean, std * varies, np.divide(1, std, out=np.zeros(3), where=varies)

    def _draw(self, rng: np.random.Generator, batches: int) -> list[Tensor]:
        """The arguments of `_loss`, each [batch * row, ...], for this rank's share of several batches."""
        buffer, own = self._buffer, self._sample_rows(rng, batches)
        sent = self._upload.arrays(own)
        rows = torch.from_numpy(own["rows"]) if buffer.device == HOST else sent["rows"]
        inputs = self._build_inputs(rows) | {SO_FAR: sent[SO_FAR]}
        policy = on_device(buffer.read_all([POLICY], rows), self._upload)[POLICY]
        if self._symmetries:
            cells, actions = (orders.index_select(0, sent["symmetry"]) for orders in self._symmetries)
            inputs["obs"], policy = inputs["obs"].gather(1, cells), policy.gather(1, actions)
        return [policy, sent["outcome"], *(inputs[name].contiguous() for name in self._names)]

    def _sample_rows(self, rng: np.random.Generator, batches: int) -> Arrays:
        """The host's part of `_draw`: rows, with their targets."""
        buffer, rows = self._buffer, self._buffer.draw(rng, batches * self._shard.rows)
        outcome = buffer.get("target", rows) * buffer.get("side", rows)  # for the player to move
        numbers = np.column_stack([outcome, buffer.get(SO_FAR, rows)])
        self._moments.add(numbers)
        mean, _, scale = self._scaling()
        scaled = ((numbers - mean) * scale).astype(np.float32)
        drawn = {
            "rows": rows,
            "outcome": outcome if self._is_bounded else scaled[:, 0],
            SO_FAR: scaled[:, 1:].clip(-SO_FAR_CLIP, SO_FAR_CLIP),
        }
        if self._symmetries:
            drawn["symmetry"] = rng.integers(len(self._symmetries[0]), size=len(rows))
        return drawn

    def _loss(self, policy: Tensor, outcome: Tensor, *columns: Tensor) -> tuple[Tensor, Tensor]:
        logits, value, added = self._network(dict(zip(self._names, columns, strict=True)))
        total, *terms = alphazero_losses(logits, value, policy, outcome, self._settings.value_weight)
        self._has_auxiliary_loss = added is not None
        auxiliary = torch.zeros_like(total) if added is None else added.mean()
        total = total + auxiliary
        return total, torch.stack([total, *terms, auxiliary])

    def _metrics(self, totals: Tensor, updates: int, size: int) -> dict[str, SupportsFloat]:
        settings = self._settings
        metrics: dict[str, SupportsFloat] = {}
        if updates:
            metrics |= zip(_METRICS, (totals / updates).unbind(), strict=True)
            if not self._has_auxiliary_loss:
                del metrics["auxiliary_loss"]
        if self._ranking:
            metrics["ranked_threshold"] = self._ranking.threshold
        if settings.search == "puct":
            metrics["temperature"] = settings.temperature.at(self._progress)
        return metrics | {
            "replay_size": size,
            "replay_fill": size / (self._buffer.capacity * self._ranks.size),
            "learning_rate": settings.learning_rate.at(self._progress),
            "native_step": float(self._trainer.step.is_native),
            UPDATES: updates,
        }
