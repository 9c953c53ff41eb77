"""The learning half of DDPG, TD3 and SAC: stores each fragment, and makes the updates that are due."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import SupportsFloat

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.algorithms.ddpg.update import CRITIC_METRICS, POLICY_METRICS, DDPGUpdate
from distrl.compute.device import convolution_dtype, seeded
from distrl.compute.flat import DownloadedWeights
from distrl.compute.step import CompiledStep
from distrl.compute.transfer import Uploader, download
from distrl.core.errors import InputError
from distrl.core.fragment import Fragment
from distrl.core.interfaces import UPDATES, Hardware, Task
from distrl.core.machine import usable_memory
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.parameters import Weights, with_networks_of
from distrl.core.rank_batches import outcomes
from distrl.core.rewards import load_scales, scales_state
from distrl.core.specs import Array, Arrays, ArraySpec, signal_column
from distrl.networks.shapes import dense_weights
from distrl.replay.blocks import ReplayBlocks
from distrl.replay.buffer import (
    HOST,
    LINKS,
    ReplayBuffer,
    fits_device,
    require_host_room,
    row_bytes,
    stored_observations,
)
from distrl.replay.inputs import on_device, viewed_steps
from distrl.replay.rate_limiter import MAX_BATCHES, RateLimiter, require_replay_size
from distrl.replay.sampler import CounterRandom, ReplaySampler, Transitions

# Sampling is a large part of a small update's cost, so more batches are sampled at once. That delays a stop.
_SMALL_UPDATE, _SMALL_BATCHES = 10**8, 64  # weights times rows; batches drawn at once
_MAX_UPDATES_PER_CALL = 4  # more would take too long to compile
_IN_REWARD_UNITS = ("mean_q", "mean_target_q", "policy_loss", "temperature")
_WEIGHT_COPIES = 5  # the weights, their targets, their gradient and Adam's moments
_PRIORITY_BYTES = 9  # for each row, at most


def updates_per_call(policy_delay: int, device: torch.device) -> int:
    """A GPU can launch many equal calls at once, so there each call spans one whole policy delay."""
    return policy_delay if device.type not in ("cpu", "mps") and policy_delay <= _MAX_UPDATES_PER_CALL else 1


class DDPGLearning:
    is_sharded = True

    def __init__(
        self,
        settings: DDPGSettings,
        task: Task,
        is_stochastic: bool,
        seed: int,
        builder: InputBuilderProtocol,
        hardware: Hardware,
    ) -> None:
        self._settings, self._is_stochastic, self._seed = settings, is_stochastic, seed
        self._device = device = torch.device(hardware.device)
        self._upload, self._hardware = Uploader(device), hardware
        self._ranks = ranks = hardware.ranks
        self._shard = ranks.shard(settings.batch_size, "ddpg.batch_size")
        if device.type == "cpu":
            _require_memory_to_update(settings, task)
        self._buffer = buffer = _allocate_replay(settings, task, builder, hardware)
        exponent = settings.priority_exponent * settings.prioritized
        self._sampler = ReplaySampler(
            buffer, builder, task.signals, settings.n_step, exponent, seed, self._upload, self._shard
        )
        self.replay_store = ReplayBlocks(buffer)
        with seeded(seed, device):
            dtype = convolution_dtype(hardware.precision, device)
            self._update = DDPGUpdate(settings, task, is_stochastic, device, dtype, self._shard)
        self._random, self._actions = CounterRandom((seed, 1, ranks.rank), device), task.actions.size
        self._names = list(task.inputs.training)
        self._next_names = [name for name in self._names if name in task.inputs.acting]
        self._group = updates_per_call(settings.policy_delay, device)
        weights = sum(len(optimizer.vector) for optimizer in self._update.optimizers.values())
        is_small = weights * settings.batch_size <= _SMALL_UPDATE
        self._rate_limiter = RateLimiter(
            settings.updates_per_step,
            settings.warmup_steps,
            2 * settings.batch_size * sum(one.spec.nbytes for one in task.inputs.training.values()),
            _SMALL_BATCHES if is_small and not exponent else MAX_BATCHES,
            self._group,
        )
        self._steps: dict[tuple[bool, ...], CompiledStep] = {}  # by which of their updates train the policy
        self._updates, self._progress = 0, 0.0
        self._pending_errors: tuple[Tensor, Callable[[], Array]] | None = None  # rows, and a download
        self._stored_priorities: Array | None = None
        self._is_warming_up = True
        self._began_trained = False  # with inherited networks, the warm-up takes no random actions

    def prepare(self, batch: Fragment) -> Fragment:
        return self._buffer.prepare(batch)

    def update(self, batch: Fragment, progress: float) -> dict[str, SupportsFloat]:
        buffer, ranks, whole = self._buffer, self._ranks, outcomes(batch)
        self._restore_priorities()
        self._scale_rewards(whole)
        changed = buffer.add(batch)
        self._sampler.add_rows(changed)
        self.replay_store.mark_changed(changed)
        steps, head, size = ranks.totals(buffer.steps, buffer.head, buffer.size)
        self._rate_limiter.add_steps(whole.steps, steps)
        metrics, first = self._set_schedules(progress), self._updates
        # For dropout and a user's encoder. The seed follows the buffer, so a checkpoint needs no generator.
        with seeded(int(np.random.default_rng([self._seed, head, ranks.rank]).integers(2**63)), self._device):
            while count := self._rate_limiter.due():
                if self._hardware.should_stop() or not self._learn(count):
                    break
                self._rate_limiter.record_updates(count)
        self._collect_errors()
        if self._updates > first:
            self._update.realign()
            self._sampler.share_highest_priority()
        fill = size / (buffer.capacity * ranks.size)
        counts = {"replay_size": size, "replay_fill": fill, UPDATES: self._updates - first}
        return {**metrics, **counts, **self._mean_metrics(first)}

    def weights(self) -> Weights:
        update = self._update
        owner = update.optimizers["policy" if update.policy.encoder else "critics"].parameters
        encoder = {name: tensor for name, tensor in owner.tensors().items() if name.startswith("encoder.")}
        policy = {f"policy.{name}": one for name, one in (encoder | update.policy.dense.folded()).items()}
        if self._is_warming_up:
            self._is_warming_up = self._ranks.totals(self._buffer.steps)[0] < self._settings.warmup_steps
        exploring = {
            "noise_scale": self._settings.noise.sigma.at(self._progress),
            "warming_up": float(self._is_warming_up and not self._began_trained),
        }
        weights = DownloadedWeights(
            policy | {name: owner.vector.new_full((), value) for name, value in exploring.items()}
        )
        networks = {name: optimizer.download_networks() for name, optimizer in update.optimizers.items()}
        rest = scales_state(self._sampler.scales)
        rest |= {"began_trained": np.array(True)} if self._updates or self._began_trained else {}
        weights.critic = lambda: (
            rest
            | {f"{name}/{key}": array for name, wait in networks.items() for key, array in wait().items()}
        )
        return weights

    def state(self) -> Arrays:
        self._restore_priorities()
        buffer, sampler = self._buffer, self._sampler
        state = {
            **self._update.state(),
            **scales_state(sampler.scales),
            "counts": np.array([buffer.tail, buffer.head, buffer.steps, self._updates]),
            "shares": np.array([self._rate_limiter.pending, self._progress, float(sampler.highest_priority)]),
        }
        if sampler.is_prioritized:
            rows = torch.arange(buffer.tail, buffer.head, device=buffer.device)
            state["priorities"] = sampler.priorities(rows).cpu().numpy()
        return state | ({"began_trained": np.array(True)} if self._began_trained else {})

    def load(self, state: Arrays) -> None:
        self._update.load(state)
        self._load_scales(state)
        self._buffer.first, self._buffer.head, self._buffer.steps, self._updates = state["counts"].tolist()
        self._rate_limiter.pending, self._progress, highest_priority = state["shares"].tolist()
        self._sampler.highest_priority.fill_(highest_priority)
        self._stored_priorities = state.get("priorities")
        self._began_trained = "began_trained" in state

    def inherit(self, state: Arrays) -> None:
        self._update.load(with_networks_of(state, self._update.state()))
        self._load_scales(state)
        *_, updates = state["counts"]
        self._began_trained = bool(updates) or "began_trained" in state

    def close(self) -> None:
        for step in self._steps.values():
            step.close()

    def _load_scales(self, state: Arrays) -> None:
        load_scales(self._sampler.scales, state)
        self._update.set_units(list(self._sampler.scales.values()))

    def _scale_rewards(self, batch: Fragment) -> None:
        """When a unit grows, the critics are rescaled to keep their values. When it shrinks they are not.

        Values that were learned in too large a unit are too coarse to be worth keeping.
        """
        scales = self._sampler.scales
        before = [(one.unit, bool(one.size)) for one in scales.values()]
        for name, scale in scales.items():
            scale.add(batch[name][batch["valid"]])
        if before == [(one.unit, bool(one.size)) for one in scales.values()]:
            return
        common_unit = self._update.unit
        self._update.set_units(list(scales.values()))
        if (self._updates or self._began_trained) and any(had_reward for _, had_reward in before):
            factors = [
                min(1.0, unit / one.unit) if had_reward else 1.0
                for (unit, had_reward), one in zip(before, scales.values(), strict=True)
            ]
            self._update.rescale(factors, min(1.0, common_unit / self._update.unit))

    def _restore_priorities(self) -> None:
        """Runs after the blocks are restored, because only they tell which rows are steps."""
        if self._stored_priorities is not None:
            buffer = self._buffer
            rows = np.arange(buffer.tail, buffer.head)
            priorities = self._stored_priorities[rows - buffer.head].astype(np.float64)
            # A step that replaced a lost row may have no priority.
            priorities[priorities == 0] = float(self._sampler.highest_priority)
            self._sampler.set_priorities(buffer.upload(rows), buffer.upload(priorities))
            self._stored_priorities = None

    def _set_schedules(self, progress: float) -> dict[str, float]:
        self._progress, settings = progress, self._settings
        for name, optimizer in self._update.optimizers.items():
            own = settings.critic_learning_rate if name == "critics" else None
            optimizer.learning_rate.fill_((own or settings.learning_rate).at(progress))
        noise = {} if self._is_stochastic else {"noise_scale": settings.noise.sigma.at(progress)}
        return noise | {"learning_rate": settings.learning_rate.at(progress)}

    def _learn(self, count: int) -> bool:
        """Makes `count` updates, unless some rank's replay has nothing to give yet."""
        updates = range(self._updates, self._updates + count)
        rows = self._sampler.draw(updates, self._shard.rows)
        if any(self._ranks.totals(rows is None)) or rows is None:
            return False
        columns = self._columns(rows, updates)
        self._collect_errors()
        errors = self._train(columns, updates)
        if errors.device != rows.device:
            self._pending_errors = rows, download(errors)
        elif self._sampler.is_prioritized:
            self._sampler.update_priorities(rows, errors)
        return True

    def _columns(self, rows: Tensor, updates: range) -> list[Tensor]:
        """The arguments of `_step`, each [update * row, ...], for this rank's rows [update, row]."""
        sampler, noises = self._sampler, self._update.noises
        inputs, *steps, following = sampler.transitions(rows.flatten())
        columns = [*(inputs[name] for name in self._names), *steps, *(following[n] for n in self._next_names)]
        if sampler.is_prioritized:
            importance = sampler.importance(rows, self._settings.importance_exponent.at(self._progress))
            columns += on_device({"importance": importance.flatten()}, self._upload).values()
        if noises:
            noise = self._random.normal(updates, rows.shape[1] * noises * self._actions)
            columns.append(noise.view(-1, noises, self._actions))
        return columns

    def _train(self, columns: list[Tensor], updates: range) -> Tensor:
        """Returns the TD errors [update, row]. Consecutive calls of one kind are launched together."""
        delay, group = self._settings.policy_delay, self._group
        flags = [(number + 1) % delay == 0 for number in updates]
        calls = [tuple(flags[start : start + group]) for start in range(0, len(flags), group)]
        columns = [one.contiguous().unflatten(0, (len(calls), -1)) for one in columns]
        errors, done = [], 0
        for with_policy, run in itertools.groupby(calls):
            if with_policy not in self._steps:
                function, state = partial(self._step, with_policy), [self._update.critic_totals]
                self._steps[with_policy] = CompiledStep(function, state, self._hardware.compile)
            own = slice(done, done := done + len(list(run)))
            errors.append(self._steps[with_policy].each(*(one[own] for one in columns)))
        self._updates = updates.stop
        return torch.cat(errors).view(len(updates), -1)

    def _step(self, with_policy: tuple[bool, ...], _: Tensor, *columns: Tensor) -> Tensor:
        """An update for each flag, on equal parts of the columns. Returns each row's error."""
        if len(with_policy) == 1:
            return self._update_on(iter(columns), with_policy[0])
        batches = zip(*(column.chunk(len(with_policy)) for column in columns), strict=True)
        return torch.cat(list(map(self._update_on, map(iter, batches), with_policy)))

    def _update_on(self, columns: Iterator[Tensor], with_policy: bool) -> Tensor:
        inputs = {name: next(columns) for name in self._names}
        action, reward, discount = next(columns), next(columns), next(columns)
        batch = Transitions(inputs, action, reward, discount, {n: next(columns) for n in self._next_names})
        importance = next(columns) if self._sampler.is_prioritized else None
        return self._update(batch, importance, next(columns, None), with_policy)

    def _collect_errors(self) -> None:
        """With the buffer on the host, the next batches are sampled while the device trains on these."""
        if self._pending_errors:
            (rows, wait), self._pending_errors = self._pending_errors, None
            errors = wait()
            if self._sampler.is_prioritized:
                self._sampler.update_priorities(rows, torch.from_numpy(errors))

    def _mean_metrics(self, first: int) -> dict[str, SupportsFloat]:
        """The means over the updates since number `first`. They stay on the device."""
        update, delay, means = self._update, self._settings.policy_delay, dict[str, Tensor]()
        for names, totals, count in (
            (CRITIC_METRICS, update.critic_totals, self._updates - first),
            (POLICY_METRICS, update.policy_totals, self._updates // delay - first // delay),
        ):
            if count:
                means |= dict(zip(names, (totals / count).unbind(), strict=True))
                totals.zero_()
        if self._is_stochastic:
            means["temperature"] = update.temperature[0]
        else:
            means.pop("entropy", None)
        means |= {name: means[name] * update.unit for name in _IN_REWARD_UNITS if name in means}
        if not getattr(update.critics.encoder, "has_auxiliary_loss", False):
            means.pop("auxiliary_loss", None)
        is_native = bool(self._steps) and all(step.is_native for step in self._steps.values())
        return {**means, "native_step": float(is_native)}


def _allocate_replay(
    settings: DDPGSettings, task: Task, builder: InputBuilderProtocol, hardware: Hardware
) -> ReplayBuffer:
    """This rank's share goes on the learner's device if it fits there, and otherwise on the host."""
    rewards = {signal_column(name): ArraySpec((), "float32") for name in task.signals}
    steps = {"action": task.actions.column.spec, **rewards, **viewed_steps(builder)}
    observations, device = stored_observations(builder), torch.device(hardware.device)
    size, ranks = settings.replay_size, hardware.ranks.size
    require_replay_size("ddpg", size, settings.rollout_length, task.envs_per_actor, ranks)
    rows, each = -(-size // ranks), row_bytes(observations, steps, LINKS)
    each += _PRIORITY_BYTES * settings.prioritized
    if not fits_device(rows * each, builder, device):
        require_host_room(size, "ddpg.replay_size", each, hardware)
        device = HOST
    return ReplayBuffer(rows, observations, steps, device)


def _require_memory_to_update(settings: DDPGSettings, task: Task) -> None:
    """Uses a low estimate that counts only the dense layers. A GPU reports by itself when it is full."""
    network, are_critics = task.network, [False] + [True] * settings.critics
    weights = sum(dense_weights(network, task.inputs.acting, task.actions.size, one) for one in are_critics)
    values = sum(column.size for column in task.inputs.training.values())
    values += sum(sum(network.widths(one)) for one in are_critics)
    size = 4 * (_WEIGHT_COPIES * weights + 2 * settings.batch_size * values)
    if (memory := usable_memory()) and size > memory:
        raise InputError(
            f"An update would take over {size / 2**30:,.1f} GiB, and the learner has {memory / 2**30:,.1f} "
            "GiB of memory in all. Lower ddpg.batch_size, ddpg.critics or network.hidden."
        )
