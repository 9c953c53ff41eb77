"""PPO's learning half.

Lag is corrected by the decoupled objective (Hilton et al. 2022, arXiv 2110.00641): the clip keeps the
policy near the one this update starts from, and each sample is weighted by that policy's probability
over the probability that the actor reported. The actor's probability already includes the normaliser of its
own version, so moving statistics are corrected along with moving weights.
"""

import json
import math
from collections.abc import Iterator
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.ppo.advantages import EqualRewards, following_rows, generalized_advantages
from distrl.algorithms.ppo.cloning import Easing, PPOCloning
from distrl.algorithms.ppo.loss import (
    bounds_loss,
    inner_bounds,
    kl_estimate,
    policy_loss,
    reference_loss,
    total_loss,
    value_loss,
)
from distrl.algorithms.ppo.network import ActorCritic, ActorCriticOutput
from distrl.algorithms.ppo.reference import ReferencePolicy
from distrl.algorithms.ppo.settings import PPOSettings
from distrl.algorithms.ppo.steering import RateLimit, SteeredRate
from distrl.compute.device import convolution_dtype, seeded, shuffled
from distrl.compute.flat import DownloadedWeights
from distrl.compute.inputs import DeviceInputs
from distrl.compute.moments import DeviceMoments, masked_moments
from distrl.compute.optimizer import Trainer
from distrl.compute.transfer import Uploader
from distrl.core.demonstrations import Cloned
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware, Task, Tensors
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.moments import VARIANCE_FLOOR
from distrl.core.parameters import SEEN_REWARDS, Weights, prefixed, section, with_networks_of
from distrl.core.rank_batches import outcomes
from distrl.core.rewards import RewardScale, adds_to_confirm, load_scales, scales_state
from distrl.core.specs import Arrays, rows_of, signal_column
from distrl.networks.encoders import auxiliary_loss
from distrl.networks.shapes import REDUCTIONS

MAX_LAG_WEIGHT = 4.0  # bounds the variance that one unlikely sample can add
_MAX_LOG_RATIO = 20.0  # far outside any clip range; an overflow in exp would turn gradients to NaN
_CHUNK_ROWS = 2048  # of a dense network that is evaluated at once; they fit a CPU's cache
_CHUNK_IMAGES = 64  # the same for images on a CPU
_BOOTSTRAP_MULTIPLE = 32  # bootstraps are padded to a multiple, since libraries tune a kernel for each shape
_SCHEDULES = ("learning_rate", "clip_range", "entropy_weight")
# In the order in which `_loss` returns them. Only some encoders have the last, so add new ones before it.
_STEP_METRICS = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "auxiliary_loss")


class PPOLearning:
    replay_store, is_sharded = None, True

    def __init__(
        self,
        settings: PPOSettings,
        task: Task,
        envs: int,
        seed: int,
        builder: InputBuilderProtocol,
        hardware: Hardware,
    ) -> None:
        """The whole batch has `envs` environments, of which this rank has its share.

        A row is one step of one of them, and rows go time first.
        """
        self._settings, self._signals, self._ranks = settings, task.signals, hardware.ranks
        self._rng = np.random.default_rng(seed)
        device = torch.device(hardware.device)
        self._upload, self._build_inputs = Uploader(device), DeviceInputs(builder)
        self._returns = DeviceMoments(len(task.signals), device)
        self._scales = {signal_column(name): RewardScale() for name in task.signals}
        weights = {signal_column(name): signal.weight or 0.0 for name, signal in task.signals.items()}
        self._equal_rewards, self._is_shared = EqualRewards(weights), task.network.shared
        with seeded(seed, device):
            dtype = convolution_dtype(hardware.precision, device)
            self._network = ActorCritic(task, settings.initial_std, dtype).to(device)
        self._length = length = settings.steps_in_sequence if task.network.memory else 1
        # A sequence is a stretch of one environment's rows that is trained on as one.
        sequences = max(1, min(settings.minibatch_size, envs * settings.rollout_length) // length)
        self._shard = hardware.ranks.shard(sequences, "ppo.minibatch_size")
        # A rank without an environment of its own gets one that has no valid step.
        all_envs, envs = envs, max(self._ranks.split(envs)[self._ranks.rank], 1)
        self._minibatch_sequences = -(-sequences * envs // all_envs)
        self._rows = rows = envs * settings.rollout_length
        self._first_rows = np.arange(rows).reshape(-1, length, envs)[:, 0]
        self._offsets = torch.arange(length, device=device)[:, None] * envs
        own_rows = -(-settings.minibatch_size // self._ranks.size)
        self._single_rows = max(own_rows, _CHUNK_ROWS * (task.network.encoder == "none"))
        if device.type == "cpu" and task.network.encoder in REDUCTIONS:
            self._single_rows = _CHUNK_IMAGES
        self._chunk_rows = length * envs if length > 1 else self._single_rows
        self._inputs = {
            name: torch.zeros(rows, *column.shape, dtype=getattr(torch, column.dtype), device=device)
            for name, column in task.inputs.training.items()
        }
        action = task.actions.column
        self._action = torch.zeros(rows, *action.shape, dtype=getattr(torch, action.dtype), device=device)
        every = settings.reference_every
        self._reference = ReferencePolicy(self._network, every) if settings.reference_weight else None
        # The old log_prob, the advantage and `valid`, then each signal's return, then each one's old value,
        # and last the log_prob of a reference policy.
        self._targets = torch.zeros(3 + 2 * len(task.signals) + bool(self._reference), rows, device=device)
        self._schedules = torch.zeros(3, device=device)  # and the weight of this rank's means
        self._bounds = torch.tensor(inner_bounds(task.actions, task.rescales_actions), device=device)
        data = (self._action, self._targets, self._schedules, *self._inputs.values())
        self._trainer = Trainer(
            self._network, self._loss, data, settings.max_grad_norm, hardware.compile, self._shard
        )
        if settings.clip_critic_apart:
            self._trainer.clip_apart(self._network.critic)
        self._cloning, self._easing = PPOCloning(settings, task, seed, builder, hardware), Easing()
        self._steering: SteeredRate | None = None
        if settings.desired_kl:
            rate, kl = self._trainer.learning_rate, _STEP_METRICS.index("kl")
            self._steering = steering = SteeredRate(rate, settings.learning_rate.start, settings.desired_kl)
            self._trainer.before_step = lambda metrics: steering.adjust(metrics[kl])
        self._limit = RateLimit(settings.max_kl, device) if settings.max_kl and not self._steering else None

    def clone(self, demonstrations: Fragment, updates: int) -> Iterator[Cloned]:
        for _ in range(adds_to_confirm(demonstrations.steps)):
            self._scale_rewards(demonstrations)
        yield from self._cloning.run(demonstrations, updates, self._network, self._returns)
        self._easing.begin()

    def prepare(self, batch: Fragment) -> Fragment:
        valid, done = batch["valid"], batch.done
        sequences = self._first_rows[valid.reshape(-1, self._length, valid.shape[1]).any(1)]
        arrays = {
            **prefixed("inputs", self._build_inputs.stored(batch)),
            **{name: rows_of(batch[name]) for name in ("action", "log_prob", "valid")},
            **self._rewards(batch),
            "terminated": batch["terminated"],
            # An episode that is abandoned has no end, but an invalid step after its last.
            "done": done | np.vstack([~valid[1:], np.zeros_like(valid[:1])]),
            "following": following_rows(done),
            "sequences": sequences if len(sequences) else self._first_rows[0, :1],  # which has no weight
        }
        return self._upload.prefetch(batch, arrays)

    def update(self, batch: Fragment, progress: float) -> dict[str, SupportsFloat]:
        """Nothing here waits for the device, unless `target_kl` is set."""
        whole = outcomes(batch)
        if not (steps := whole.steps):
            return {}
        schedules = {name: getattr(self._settings, name).at(progress) for name in _SCHEDULES}
        rate, clip_range, entropy_weight = schedules.values()
        has_outlier, freezes_policy = self._scale_rewards(whole), self._equal_rewards.add(whole)
        is_held, factor = self._easing.next_update(self._is_shared)
        freezes_policy, schedules["learning_rate"] = freezes_policy or is_held, (rate := rate * factor)
        # If the rewards favour no action, standardised advantages are only noise, so the policy is frozen.
        if freezes_policy:  # the critic goes on learning, unless that would move the policy's layers
            rate, entropy_weight = 0.0 if self._is_shared else rate, 0.0
        weight = batch.steps / steps / self._shard.fraction  # ranks count by their valid steps
        current = {
            **prefixed("inputs", self._build_inputs.current(batch)),
            **self._rewards(batch),  # connectors may have changed them
            "schedules": np.array([rate, clip_range, entropy_weight, weight], np.float32),
        }
        data = self._upload.finish(batch if batch.upload else self.prepare(batch), current)
        self._trainer.learning_rate.copy_(data["schedules"][0])
        self._schedules.copy_(data["schedules"][1:])
        if self._steering:
            self._steering.begin_update(is_steered=not freezes_policy, is_zero=not rate)
        metrics: dict[str, SupportsFloat] = dict(schedules)
        if self._limit:
            self._trainer.learning_rate.mul_(self._limit.share)
            metrics["learning_rate"] = self._limit.share * schedules["learning_rate"]
        metrics |= self._set_targets(data, steps, has_outlier, freezes_policy)
        metrics |= self._run_epochs(data["sequences"])
        if self._steering:
            metrics["learning_rate"] = self._steering.value.clone()
        return metrics | {"native_step": float(self._trainer.step.is_native)}

    def weights(self) -> Weights:
        tensors, parts = self._trainer.parameters.tensors(), self._network.acting_parts
        weights = DownloadedWeights({name: one for name, one in tensors.items() if name.startswith(parts)})
        networks, returns = self._trainer.download_networks(), self._returns.download()
        scales = scales_state(self._scales)
        weights.critic = lambda: networks() | prefixed("returns", returns()) | scales
        return weights

    def state(self) -> Arrays:
        rng = np.frombuffer(json.dumps(self._rng.bit_generator.state).encode(), np.uint8)
        state = {**self._trainer.state(), **prefixed("returns", self._returns.state()), "rng": rng}
        state |= (self._steering.state() if self._steering else {}) | self._easing.state()
        state |= self._limit.state() if self._limit else {}
        state |= self._reference.state() if self._reference else {}
        return state | scales_state(self._scales) | prefixed(SEEN_REWARDS, self._equal_rewards.state())

    def load(self, state: Arrays) -> None:
        self._trainer.load(state)
        self._load_scales(state)
        self._easing.load(state)
        self._equal_rewards.load(section(SEEN_REWARDS, state))
        if self._steering:
            self._steering.load(state)
        if self._limit:
            self._limit.load(state)
        if self._reference:
            self._reference.load(state)
        self._rng.bit_generator.state = json.loads(state["rng"].tobytes())

    def inherit(self, state: Arrays) -> None:
        self._trainer.load(with_networks_of(state, self._trainer.state()))
        self._load_scales(state)
        self._easing.load(state)

    def close(self) -> None:
        self._trainer.step.close()

    def _loss(
        self, action: Tensor, targets: Tensor, schedules: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The loss and metrics of one minibatch. `rest` is the batch's input columns, then the rows."""
        *columns, rows = rest
        inputs = {
            name: column.index_select(0, rows) for name, column in zip(self._inputs, columns, strict=True)
        }
        targets, heads = targets.index_select(1, rows), len(self._signals)
        old_log_prob, advantage, valid, *by_head = targets
        clip_range, entropy_weight, rank_weight = schedules
        # Single rows are drawn among the valid ones, but a sequence may hold others.
        share = valid / valid.sum().clamp(min=1) if self._length > 1 else None

        def mean(terms: Tensor) -> Tensor:
            if not terms.dim():  # the same for every row
                return terms
            return terms.mean() if share is None else (terms * share).sum()

        outputs = self._network(inputs, action.index_select(0, rows), self._length)
        log_ratio = (outputs.log_prob - old_log_prob).clamp(max=_MAX_LOG_RATIO)
        ratio = log_ratio.exp()
        policy, entropy = mean(policy_loss(ratio, advantage, clip_range)), mean(outputs.entropy)
        values = outputs.values.unbind(1) if heads > 1 else [outputs.values.squeeze(1)]  # needs no copy
        first, *others = (
            mean(value_loss(*head, self._settings.value_clip))
            for head in zip(values, by_head[:heads], by_head[heads : 2 * heads], strict=True)
        )
        critic = 0.5 * sum(others, first)
        loss = total_loss(policy, critic, entropy, self._settings.value_weight, entropy_weight)
        if self._settings.bounds_weight and (count := self._bounds.shape[1]):
            excess = bounds_loss(outputs.policy[:, -count:], *self._bounds)
            loss = loss + self._settings.bounds_weight * mean(excess)
        if self._reference:
            penalty = reference_loss(ratio, outputs.log_prob, by_head[-1])
            loss = loss + self._settings.reference_weight * mean(penalty)
        clipped = ((ratio - 1).abs() > clip_range).float()
        metrics = [policy, critic, entropy, mean(kl_estimate(ratio, log_ratio)), mean(clipped)]
        if (auxiliary := auxiliary_loss(self._network.policy.encoder, outputs.features, inputs)) is not None:
            metrics.append(mean(auxiliary))
            loss = loss + metrics[-1]
        if self._shard.is_whole:
            return loss, torch.stack(metrics)
        return loss * rank_weight, torch.stack(metrics) * rank_weight

    def _load_scales(self, state: Arrays) -> None:
        """Loads the statistics that give the critic's outputs their scale."""
        self._returns.load(section("returns", state))
        load_scales(self._scales, state)

    def _scale_rewards(self, batch: Fragment) -> bool:
        """Updates each signal's scale, and returns whether any reward is beyond its outlier limit."""
        has_outlier = False
        for index, (name, scale) in enumerate(self._scales.items()):
            rewards, size, unit = batch[name][batch["valid"]], scale.size, scale.unit
            scale.add(rewards)
            has_outlier |= float(np.abs(rewards).max()) > scale.limit
            # The returns' moments follow rewards that grow, but would never forget a scale that is too large.
            if self._settings.normalize_returns and (scale.unit < unit or (scale.size and not size)):
                self._returns.rescale(index, scale.unit / unit)
        return has_outlier

    def _rewards(self, batch: Fragment) -> Arrays:
        return {name: batch[name] for name in self._scales if name in batch.arrays}

    @torch.no_grad()
    def _set_targets(self, data: Tensors, steps: int, has_outlier: bool, freezes_policy: bool) -> Tensors:
        """Computes this rank's advantages and returns, and returns metrics about all ranks' `steps`.

        An outlier among the rewards may be a first success, so it is clipped only in the critic's targets.
        """
        valid, moments, ranks = data["valid"], self._returns, self._ranks
        log_prob, outputs = self._evaluate(data)
        values = outputs.t() * moments.std + moments.mean  # [signal, point]
        errors = by_signal = self._advantages(data, values)
        if has_outlier:
            limited = {name: data[name].clamp(-one.limit, one.limit) for name, one in self._scales.items()}
            errors = self._advantages(data | limited, values)
        returns = values[:, : self._rows] + errors
        returns_mean, returns_variance = masked_moments(returns, valid, ranks)
        if self._settings.normalize_returns:
            moments.add(returns_mean, returns_variance, steps)
        standardized = (returns - moments.mean) / moments.std
        # Until a signal's first reward, its advantages are the noise of a critic with no scale yet.
        weights = [
            0.0 if freezes_policy or not scale.size else signal.weight
            for signal, scale in zip(self._signals.values(), self._scales.values(), strict=True)
        ]
        first, *others = (own * weight for own, weight in zip(by_signal, weights, strict=True))
        advantage = sum(others, first)
        mean, variance = masked_moments(advantage, valid, ranks)
        # The floor keeps noise from being scaled up to the size of a signal.
        if (floor := self._settings.advantage_floor) and self._settings.normalize_returns:
            spreads = (
                std * (floor * (weight or 0.0)) for std, weight in zip(moments.std, weights, strict=True)
            )
            variance = variance.clamp(min=sum(one.square() for one in spreads))
        lag_log_ratio = (log_prob - data["log_prob"]).clamp(max=_MAX_LOG_RATIO).to(values.dtype)
        lag_ratio = lag_log_ratio.exp()
        # The surrogate is linear in a positive factor of the advantage, so the weight can be folded in.
        weighted = (
            lag_ratio.clamp(max=MAX_LAG_WEIGHT) * (advantage - mean) / (variance + VARIANCE_FLOOR).sqrt()
        )
        old_outputs = outputs[: self._rows].unbind(1)  # the value clip's centre
        targets = [log_prob, weighted, valid, *standardized, *old_outputs]
        if self._reference:
            self._reference.begin_update()
            targets.append(torch.cat([one.log_prob for one in self._outputs_of(self._reference.network)]))
        for row, target in zip(self._targets, targets, strict=True):
            row.copy_(target)
        min_variance = 1e-12 * moments.std.square()
        explained = (1 - masked_moments(errors, valid, ranks)[1] / (returns_variance + min_variance))[:, 0]
        heads = dict(zip(self._signals, explained, strict=True)) if len(explained) > 1 else {}
        return {
            "behavior_kl": ranks.sum((kl_estimate(lag_ratio, lag_log_ratio) * valid).sum()) / steps,
            "explained_variance": explained[0],
            **prefixed("signal_explained_variance", heads),
        }

    def _advantages(self, data: Tensors, values: Tensor) -> Tensor:
        """values [signal, point] -> [signal, row]"""
        done, gae_lambda, by_signal = data["done"], self._settings.gae_lambda, []
        for (name, signal), own in zip(self._signals.items(), values, strict=True):
            assert signal.gamma is not None
            following = own.take(data["following"])  # a time limit bootstraps from the last observation
            if signal.episodic:
                following = following.masked_fill(data["terminated"], 0.0)
            reward, now = data[signal_column(name)], own[: self._rows].view(done.shape)
            gae = generalized_advantages(reward, now, following, done, signal.gamma, gae_lambda)
            by_signal.append(gae.flatten())
        return torch.stack(by_signal)

    def _evaluate(self, data: Tensors) -> tuple[Tensor, Tensor]:
        """Returns log_prob [row], and the critic's outputs [point, signal].

        The points are the rows, then each environment's next observation, then each ended episode's last.
        """
        bootstraps = self._build_inputs(section("inputs", data), self._inputs)
        self._action.copy_(data["action"])
        log_probs, values = [], []
        for outputs in self._outputs_of(self._network):
            log_probs.append(outputs.log_prob)
            values.append(outputs.values)
        log_prob = torch.cat(log_probs)
        count = len(next(iter(bootstraps.values())))
        padded = torch.arange(count + -count % _BOOTSTRAP_MULTIPLE, device=log_prob.device) % count
        for rows in padded.split(self._single_rows):
            inputs = {name: one.index_select(0, rows) for name, one in bootstraps.items()}
            values.append(self._network.values(inputs))
        return log_prob, torch.cat(values)[: self._rows + count]

    def _outputs_of(self, network: ActorCritic) -> Iterator[ActorCriticOutput]:
        """For the batch's rows, a chunk at a time."""
        for start in range(0, self._rows, self._chunk_rows):
            chunk = slice(start, start + self._chunk_rows)
            inputs = {name: whole[chunk] for name, whole in self._inputs.items()}
            yield network(inputs, self._action[chunk], self._length)

    def _run_epochs(self, sequences: Tensor) -> dict[str, SupportsFloat]:
        """`sequences` are the first rows of those that hold a valid step."""
        settings, size = self._settings, self._minibatch_sequences
        count = len(sequences)
        # All ranks make the same number of steps, which is enough for each to use all its sequences.
        counts, needs = zip(*self._ranks.gather_ints(count, math.ceil(count / size)), strict=True)
        steps = max(*needs, math.ceil(sum(counts) / self._shard.whole))
        # A graph has one shape, so the last minibatch is filled up from the start of the shuffle.
        padded = torch.arange(steps * size, device=sequences.device) % count
        metrics, kl = [], _STEP_METRICS.index("kl")
        for _ in range(settings.epochs):
            drawn = shuffled(sequences, int(self._rng.integers(2**62)) + self._ranks.rank).index_select(
                0, padded
            )
            minibatches = (drawn.view(-1, 1, size) + self._offsets).flatten(1)
            metrics.append(self._trainer.step.each(minibatches).mean(0))
            if settings.target_kl and metrics[-1][kl] > settings.target_kl:
                break
        self._trainer.realign()
        if self._limit:
            self._limit.adjust(metrics[-1][kl])
        *means, gradient_norm = torch.stack(metrics).mean(0)
        return {
            **dict(zip(_STEP_METRICS, means, strict=False)),
            "gradient_norm": gradient_norm,
            "kl": metrics[-1][kl],
            "epochs": len(metrics),
        }
