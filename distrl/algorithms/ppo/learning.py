"""PPO's learning half.

Lag is corrected by the decoupled objective (Hilton et al. 2022, arXiv 2110.00641): the clip holds the
policy near the one this update starts from, and each sample is weighted by that policy's probability
over the probability that the actor reported. The actor's figure already includes the normaliser of its
own version, so moving statistics are corrected along with moving weights.
"""

import json
import math

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.ppo.advantages import advantages
from distrl.algorithms.ppo.loss import guess_error, kl_estimate, policy_loss, squared_error
from distrl.algorithms.ppo.network import ActorCritic
from distrl.algorithms.ppo.settings import PPOSettings
from distrl.compute.device import convolution_dtype, seeded
from distrl.compute.trainer import Trainer
from distrl.compute.transfer import Uploader
from distrl.core.fragment import Fragment
from distrl.core.inheritance import with_networks_of
from distrl.core.interfaces import Hardware, Sight, Task
from distrl.core.moments import Moments
from distrl.core.parameters import Weights, prefixed, section
from distrl.core.specs import MASK, Array, Arrays, rows_of, signal_column, take

MAX_LAG_WEIGHT = 4.0  # bounds the variance that one unlikely sample can add
_MAX_LOG_RATIO = 20.0  # far outside any clip range; an overflow in exp would turn gradients to NaN
_GUESS_WEIGHT = 0.25  # small, since a mask need not follow from the observation
_CHUNK_ROWS = 2048  # fits a CPU's cache; on a GPU, one chunk is uploaded while the last is evaluated
_STEP_FIGURES = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "auxiliary_loss")


class PPOLearning:
    archive = None

    def __init__(
        self, settings: PPOSettings, task: Task, envs: int, seed: int, see: Sight, hardware: Hardware
    ) -> None:
        """A batch has `envs` environments. A row is one step of one of them, and rows go time first."""
        self._settings = settings
        self._signals = task.signals
        self._see = see
        self._rng = np.random.default_rng(seed)
        self._returns = Moments((len(task.signals),))
        device = torch.device(hardware.device)
        self._upload = Uploader(device)
        with seeded(seed, device):
            dtype = convolution_dtype(hardware.precision, device)
            self._network = ActorCritic(task, settings.initial_std, dtype).to(device)
        self._rows = rows = envs * settings.rollout_length
        self._length = length = settings.steps_in_sequence if task.network.memory else 1
        # A sequence is a stretch of one environment's rows that is trained on as one.
        sequences = np.arange(rows).reshape(-1, length, envs)
        self._first_rows, self._offsets = sequences[:, 0], sequences[0, :, :1]
        self._minibatch_sequences = max(1, min(settings.minibatch_size, rows) // length)
        self._ranks = hardware.ranks
        self._shard = hardware.ranks.shard(self._minibatch_sequences, "ppo.minibatch_size")
        self._single_rows = _CHUNK_ROWS if task.network.encoder == "none" else settings.minibatch_size
        self._chunk_rows = length * envs if length > 1 else self._single_rows
        self._inputs = {
            name: torch.zeros(rows, *column.shape, dtype=getattr(torch, column.dtype), device=device)
            for name, column in task.inputs.training.items()
        }
        action = task.actions.column
        self._action = torch.zeros(rows, *action.shape, dtype=getattr(torch, action.dtype), device=device)
        self._targets = torch.zeros(3 + 2 * len(task.signals), rows, device=device)  # see `_loss`
        self._schedules = torch.zeros(2, device=device)
        data = (self._action, self._targets, self._schedules, *self._inputs.values())
        self._trainer = Trainer(
            self._network, self._loss, data, settings.max_grad_norm, hardware.compile, self._shard
        )

    def prepare(self, batch: Fragment) -> Fragment:
        return batch

    def update(self, batch: Fragment, progress: float) -> dict[str, float]:
        if not batch.steps:
            return {}
        return {
            **self._set_schedules(progress),
            **self._set_targets(batch),
            **self._run_epochs(batch["valid"]),
            "native_step": float(self._trainer.step.is_native),
        }

    def weights(self) -> Weights:
        return self._trainer.parameters.weights(self._network.acting_parts)

    def state(self) -> Arrays:
        rng = np.frombuffer(json.dumps(self._rng.bit_generator.state).encode(), np.uint8)
        return {**self._trainer.state(), **prefixed("returns", self._returns.state()), "rng": rng}

    def load(self, state: Arrays) -> None:
        self._trainer.load(state)
        self._returns.load(section("returns", state))
        self._rng.bit_generator.state = json.loads(state["rng"].tobytes())

    def inherit(self, state: Arrays) -> None:
        self._trainer.load(with_networks_of(state, self._trainer.state()))
        self._returns.load(section("returns", state))  # the critic's outputs are in its units

    def close(self) -> None:
        self._trainer.step.close()

    def _loss(
        self, action: Tensor, targets: Tensor, schedules: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        *columns, rows = rest
        shard, usual_valid = self._shard, None
        if not shard.is_whole:
            if self._length > 1:  # what this rank would have, if the valid rows were spread evenly
                usual_valid = targets[2].index_select(0, rows).sum() * shard.fraction
            rows = shard.of(rows.view(self._length, -1)).reshape(-1)
        inputs = {
            name: column.index_select(0, rows) for name, column in zip(self._inputs, columns, strict=True)
        }
        targets, heads = targets.index_select(1, rows), len(self._signals)
        old_log_prob, advantage, valid, *by_head = targets
        clip_range, entropy_weight = schedules
        # Single rows are drawn among the valid ones, but a sequence may hold others.
        share = valid / (valid.sum() if usual_valid is None else usual_valid) if self._length > 1 else None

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
            mean(squared_error(*head, self._settings.value_clip))
            for head in zip(values, by_head[:heads], by_head[heads:], strict=True)
        )
        critic = 0.5 * sum(others, first)
        loss = policy + self._settings.value_weight * critic - entropy_weight * entropy
        clipped = ((ratio - 1).abs() > clip_range).float()
        figures = [policy, critic, entropy, mean(kl_estimate(ratio, log_ratio)), mean(clipped)]
        if outputs.legality is not None:
            loss = loss + _GUESS_WEIGHT * mean(guess_error(outputs.legality, inputs[MASK]))
        if (auxiliary := self._network.auxiliary_loss(outputs.features, inputs)) is not None:
            figures.append(mean(auxiliary))
            loss = loss + figures[-1]
        return loss, torch.stack(figures)

    def _set_schedules(self, progress: float) -> dict[str, float]:
        settings = self._settings
        rate = settings.learning_rate.at(progress)
        clip_range, entropy_weight = settings.clip_range.at(progress), settings.entropy_weight.at(progress)
        self._trainer.learning_rate.fill_(rate)
        self._schedules.copy_(self._upload(np.array([clip_range, entropy_weight], np.float32)))
        return {"learning_rate": rate, "clip_range": clip_range, "entropy_weight": entropy_weight}

    def _set_targets(self, batch: Fragment) -> dict[str, float]:
        valid = batch["valid"].ravel()
        log_prob, values = self._evaluate(batch)
        by_signal, old_value = self._advantages(batch, values), values[: self._rows]
        returns = old_value + by_signal
        old_output = self._standardized(old_value)  # the value clip's centre, so before the scale moves
        if self._settings.normalize_returns:
            self._returns.add(returns.compress(valid, 0))
        advantage = by_signal.dot(np.array([signal.weight for signal in self._signals.values()]))
        lag_log_ratio = np.minimum(log_prob - batch["log_prob"].ravel(), _MAX_LOG_RATIO).astype(np.float64)
        lag_ratio = np.exp(lag_log_ratio)
        mean, std = advantage[valid].mean(), advantage[valid].std()
        # The surrogate is linear in a positive factor of the advantage, so the weight can be folded in.
        weighted = np.minimum(lag_ratio, MAX_LAG_WEIGHT) * (advantage - mean) / (std + 1e-8)
        targets = [log_prob, weighted, valid, *self._standardized(returns).T, *old_output.T]
        self._targets.copy_(self._upload(np.array(targets, np.float32)))
        explained = [
            float(1 - a[valid].var() / (r[valid].var() + 1e-12))
            for a, r in zip(by_signal.T, returns.T, strict=True)
        ]
        heads = dict(zip(self._signals, explained, strict=True)) if len(explained) > 1 else {}
        return {
            "behavior_kl": float(kl_estimate(lag_ratio, lag_log_ratio)[valid].mean()),
            "explained_variance": explained[0],
            **{f"signal_explained_variance/{name}": share for name, share in heads.items()},
        }

    def _advantages(self, batch: Fragment, values: Array) -> Array:
        """values [row + env + episode, signal] -> [row, signal]"""
        envs, by_signal = batch["valid"].shape[1], []
        for (name, signal), own in zip(self._signals.items(), values.T, strict=True):
            in_fragment, final = own[: self._rows + envs].reshape(-1, envs), own[self._rows + envs :]
            assert signal.gamma is not None
            gae = signal.gamma, self._settings.gae_lambda, signal_column(name), bool(signal.episodic)
            by_signal.append(advantages(batch, in_fragment, final, *gae).ravel())
        return np.stack(by_signal, 1)

    def _standardized(self, returns: Array) -> Array:
        standardized: Array = (returns - self._returns.mean) / self._returns.std
        return standardized

    @torch.no_grad()
    def _evaluate(self, batch: Fragment) -> tuple[Array, Array]:
        """Put the batch on the device. Returns log_prob [row], and the values of rows, then bootstraps."""
        steps, bootstraps = self._see(batch)
        self._action.copy_(self._to_device(rows_of(batch["action"])))
        log_probs, values = [], []
        for turn, start in enumerate(range(0, self._rows, self._chunk_rows)):
            chunk = slice(start, start + self._chunk_rows)
            inputs = {
                name: whole[chunk].copy_(self._to_device(steps[name][chunk]))
                for name, whole in self._inputs.items()
            }
            if turn % self._ranks.size == self._ranks.rank:
                outputs = self._network(inputs, self._action[chunk], self._length)
                log_probs.append(outputs.log_prob)
                values.append(outputs.values)
            else:  # the sum over the ranks fills these in
                log_probs.append(torch.zeros_like(self._targets[0, chunk]))
                values.append(self._targets.new_zeros(len(log_probs[-1]), len(self._signals)))
        log_prob, values = self._ranks.sum(torch.cat(log_probs)), [self._ranks.sum(torch.cat(values))]
        for start in range(0, len(next(iter(bootstraps.values()))), self._single_rows):
            some = take(bootstraps, slice(start, start + self._single_rows))
            values.append(self._network.values({name: self._to_device(one) for name, one in some.items()}))
        unscaled = torch.cat(values).cpu().numpy() * self._returns.std + self._returns.mean
        return log_prob.cpu().numpy(), unscaled

    def _to_device(self, array: Array) -> Tensor:
        return self._upload(np.require(array, requirements=["C", "A", "W"]))

    def _run_epochs(self, valid: Array) -> dict[str, float]:
        settings = self._settings
        useful = self._first_rows[valid.reshape(-1, self._length, valid.shape[1]).any(1)]
        shape = (math.ceil(len(useful) / self._minibatch_sequences), self._minibatch_sequences)
        figures, kl = [], _STEP_FIGURES.index("kl")
        for _ in range(settings.epochs):
            # A graph has one shape, so the last minibatch is filled up from the start of the shuffle.
            drawn = np.resize(self._rng.permutation(useful), shape)
            minibatches = self._upload((drawn[:, None] + self._offsets).reshape(len(drawn), -1))
            figures.append(torch.stack([self._trainer.step(rows).clone() for rows in minibatches]).mean(0))
            if settings.target_kl and figures[-1][kl] > settings.target_kl:
                break
        self._trainer.realign()
        *means, gradient_norm = torch.stack(figures).mean(0).tolist()
        return {
            **dict(zip(_STEP_FIGURES, means, strict=False)),
            "gradient_norm": gradient_norm,
            "kl": float(figures[-1][kl]),
            "epochs": len(figures),
        }
