"""The learning half of DDPG, TD3 and SAC: each fragment goes into the replay, and pays for its updates."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.algorithms.ddpg.storage import allocate_replay, require_room_to_update
from distrl.algorithms.ddpg.update import CRITIC_FIGURES, POLICY_FIGURES, Update
from distrl.compute.device import convolution_dtype, seeded
from distrl.compute.flat import DownloadedWeights
from distrl.compute.step import CompiledStep
from distrl.compute.transfer import Uploader
from distrl.core.fragment import Fragment
from distrl.core.inheritance import with_networks_of
from distrl.core.interfaces import UPDATES, Hardware, Sight, Task
from distrl.core.parameters import Weights
from distrl.core.specs import Array, Arrays
from distrl.replay.blocks import Blocks
from distrl.replay.rate_limiter import RateLimiter
from distrl.replay.sampler import Sampler, Transitions


class DDPGLearning:
    def __init__(
        self,
        settings: DDPGSettings,
        task: Task,
        is_stochastic: bool,
        seed: int,
        sight: Sight,
        hardware: Hardware,
    ) -> None:
        self._settings, self._is_stochastic, self._seed = settings, is_stochastic, seed
        self._device = device = torch.device(hardware.device)
        self._upload, self._is_recalled = Uploader(device), hardware.is_recalled
        if device.type == "cpu":
            require_room_to_update(settings, task)
        self._ring = ring = allocate_replay(settings, task, sight, device, hardware.local_ranks)
        exponent = settings.priority_exponent * settings.prioritized
        self._sampler = Sampler(ring, sight, task.signals, settings.n_step, exponent, self._upload)
        self.archive = Blocks(ring)
        self._shard = hardware.ranks.shard(settings.batch_size, "ddpg.batch_size")
        with seeded(seed, device):
            dtype = convolution_dtype(hardware.precision, device)
            self._update = Update(settings, task, is_stochastic, device, dtype, self._shard)
        self._names = (
            list(task.inputs.training),
            [name for name in task.inputs.training if name in task.inputs.acting],
        )
        batch_bytes = 2 * settings.batch_size * sum(one.spec.nbytes for one in task.inputs.training.values())
        self._rate_limiter = RateLimiter(settings.updates_per_step, settings.warmup_steps, batch_bytes)
        self._steps = {
            with_policy: CompiledStep(
                partial(self._step, with_policy), [self._update.critic_totals], hardware.compile
            )
            for with_policy in (True, False)[: 1 + (settings.policy_delay > 1)]
        }
        self._updates, self._progress = 0, 0.0
        self._stored_priorities: Array | None = None
        self._began_trained = False  # then its policy fills the replay, and not random actions

    def prepare(self, batch: Fragment) -> Fragment:
        return batch

    def update(self, batch: Fragment, progress: float) -> dict[str, float]:
        ring = self._ring
        self._restore_priorities()
        changed = ring.add(batch)
        self._sampler.admit(changed)
        self.archive.note(changed)
        self._rate_limiter.earn(batch.steps, ring.steps)
        figures, first = self._set_schedules(progress), self._updates
        # Seeded by where the run stands, so that a checkpoint needs no generator.
        rng = np.random.default_rng([self._seed, ring.head])
        with seeded(int(rng.integers(2**63)), self._device):
            while count := self._rate_limiter.due():
                if self._is_recalled() or not self._learn(rng, count):
                    break
                self._rate_limiter.pay(count)
        if self._updates > first:
            self._update.realign()
        size = ring.size
        figures |= {"replay_size": size, "replay_fill": size / ring.capacity, UPDATES: self._updates - first}
        return figures | self._means(first)

    def weights(self) -> Weights:
        update = self._update
        owner = update.optimizers["policy" if update.policy.encoder else "critics"].parameters
        encoder = {name: tensor for name, tensor in owner.tensors().items() if name.startswith("encoder.")}
        policy = {f"policy.{name}": one for name, one in (encoder | update.policy.dense.folded()).items()}
        exploring = {
            "noise_scale": self._settings.noise.sigma.at(self._progress),
            "warming_up": float(self._ring.steps < self._settings.warmup_steps and not self._began_trained),
        }
        return DownloadedWeights(
            policy | {name: torch.tensor(value).to(self._device) for name, value in exploring.items()}
        )

    def state(self) -> Arrays:
        self._restore_priorities()
        ring, sampler = self._ring, self._sampler
        state = self._update.state() | {
            "counts": np.array([ring.tail, ring.head, ring.steps, self._updates]),
            "shares": np.array([self._rate_limiter.owed, self._progress, sampler.highest_priority]),
        }
        if sampler.is_prioritized:
            state["priorities"] = sampler.priorities(np.arange(ring.tail, ring.head))
        return state | ({"began_trained": np.array(True)} if self._began_trained else {})

    def load(self, state: Arrays) -> None:
        self._update.load(state)
        self._ring.first, self._ring.head, self._ring.steps, self._updates = state["counts"].tolist()
        self._rate_limiter.owed, self._progress, self._sampler.highest_priority = state["shares"].tolist()
        self._stored_priorities = state.get("priorities")
        self._began_trained = "began_trained" in state

    def inherit(self, state: Arrays) -> None:
        self._update.load(with_networks_of(state, self._update.state()))
        *_, updates = state["counts"]
        self._began_trained = bool(updates) or "began_trained" in state

    def close(self) -> None:
        for step in self._steps.values():
            step.close()

    def _restore_priorities(self) -> None:
        """Once the archive is back, which tells which rows are steps."""
        if self._stored_priorities is not None:
            rows = np.arange(self._ring.tail, self._ring.head)
            self._sampler.set_priorities(rows, self._stored_priorities[rows - self._ring.head])
            self._stored_priorities = None

    def _set_schedules(self, progress: float) -> dict[str, float]:
        self._progress, settings = progress, self._settings
        for name, optimizer in self._update.optimizers.items():
            own = settings.critic_learning_rate if name == "critics" else None
            optimizer.learning_rate.fill_((own or settings.learning_rate).at(progress))
        noise = {} if self._is_stochastic else {"noise_scale": settings.noise.sigma.at(progress)}
        return noise | {"learning_rate": settings.learning_rate.at(progress)}

    def _learn(self, rng: np.random.Generator, count: int) -> bool:
        """Makes `count` updates, unless the replay has nothing to give yet."""
        sampler, size = self._sampler, self._settings.batch_size
        if (drawn := sampler.draw(rng, count * size)) is None:
            return False
        rows = self._shard.of(drawn.reshape(count, size)).ravel()
        inputs, *steps, following = sampler.transitions(rows)
        names, next_names = self._names
        columns = [*(inputs[name] for name in names), *steps, *(following[name] for name in next_names)]
        if sampler.is_prioritized:
            columns.append(self._upload(self._shard.of(self._importance(drawn.reshape(count, size))).ravel()))
        errors = []
        for batch in zip(*(column.contiguous().split(len(rows) // count) for column in columns), strict=True):
            self._updates += 1
            error = self._steps[self._updates % self._settings.policy_delay == 0](*batch)
            if sampler.is_prioritized:
                errors.append(error.clone())
        if errors:
            own = {"rows": rows, "errors": torch.cat(errors).cpu().numpy()}
            parts = self._shard.ranks.gather(own)
            # In the order drawn, since a row that was drawn twice keeps its later error.
            sampler.note_errors(
                *(np.hstack([one[n].reshape(count, -1) for one in parts]).ravel() for n in own)
            )
        return True

    def _importance(self, rows: Array) -> Array:
        """For rows [batch, row], weights that undo their priorities' bias. Each batch's largest is 1."""
        priorities, exponent = (
            self._sampler.priorities(rows),
            self._settings.importance_exponent.at(self._progress),
        )
        weights: Array = (priorities.min(1, keepdims=True) / priorities) ** exponent
        return weights.astype(np.float32)

    def _step(self, with_policy: bool, _: Tensor, *columns: Tensor) -> Tensor:
        rest = iter(columns)
        inputs = {name: next(rest) for name in self._names[0]}
        action, reward, discount = next(rest), next(rest), next(rest)
        batch = Transitions(inputs, action, reward, discount, {name: next(rest) for name in self._names[1]})
        return self._update(batch, next(rest, None), with_policy)

    def _means(self, first: int) -> dict[str, float]:
        """Of the updates after the `first`."""
        update, delay, means = self._update, self._settings.policy_delay, dict[str, float]()
        for names, totals, count in (
            (CRITIC_FIGURES, update.critic_totals, self._updates - first),
            (POLICY_FIGURES, update.policy_totals, self._updates // delay - first // delay),
        ):
            if count:
                means |= dict(zip(names, (totals / count).tolist(), strict=True))
                totals.zero_()
        if self._is_stochastic:
            means["temperature"] = float(update.temperature)
        else:
            means.pop("entropy", None)
        if not getattr(update.critics.encoder, "has_auxiliary_loss", False):
            means.pop("auxiliary_loss", None)
        is_native = all(step.is_native for step in self._steps.values())
        return means | {"native_step": float(is_native)}
