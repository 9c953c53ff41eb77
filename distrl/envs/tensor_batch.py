"""Steps a simulator that works on tensors, and keeps what it returns on the device."""

import functools
import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distrl.compute.step import RepeatedStep
from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.core.interfaces import CompileMode
from distrl.core.spaces import ObservationPart, Spaces
from distrl.core.specs import MASK
from distrl.envs.batch import MAX_FIRST_SEED
from distrl.envs.batched import BatchedSimulator, is_listed
from distrl.envs.calls import EnvCall
from distrl.envs.info import InfoSums
from distrl.envs.masks import find_mask, require_no_mask
from distrl.envs.nested import leaves, map_leaves, to_numpy
from distrl.envs.reader import StepReader, look_up
from distrl.envs.results import StepError
from distrl.envs.tensor_info import TensorInfoSums, tensor_success

log = logging.getLogger(__name__)


class TensorBatch:
    """The counterpart of `SharedBatch`. A step overwrites these tensors [env, ...], so graphs can read them:

    obs         what to act on next, by column
    mask        the legal actions under `MASK`, or nothing
    outcome     the rewards, `terminated`, `truncated` and `valid`
    final_obs   what the step led to, where it has ended an episode
    success     what `success_of` gives, in the same rows
    is_partial  whether the current episode was shortened. Whoever counts the episodes clears it.
    """

    def __init__(
        self,
        simulator: BatchedSimulator,
        spaces: Spaces,
        reader: StepReader,
        device: torch.device,
        mode: CompileMode,
        spreads: bool,
    ) -> None:
        self._simulator, self._reader, self._spreads, self._device = simulator, reader, spreads, device
        self._parts = spaces.named_parts(without_mask=reader.mask_source == "observation")
        self._mode = simulator.metadata["autoreset_mode"]
        may_capture = simulator.metadata.get("capturable") is True and simulator.device == device
        self._compile = mode if may_capture else "eager"

        def zeros(dtype: str, *shape: int) -> Tensor:
            return torch.zeros(simulator.num_envs, *shape, dtype=getattr(torch, dtype), device=device)

        self.obs, self.final_obs = (
            {name: zeros(one.dtype, *one.shape) for name, one in reader.columns.items()} for _ in range(2)
        )
        self.mask = {MASK: zeros("bool", reader.masks.size)} if reader.masks else {}
        self.outcome = {name: zeros("float32") for name in ("reward", *reader.signal_keys)}
        self.outcome |= {name: zeros("bool") for name in ("terminated", "truncated", "valid")}
        self.is_partial, self.success = zeros("bool"), zeros("float32") + UNKNOWN_SUCCESS
        self._has_success = False
        self._info = TensorInfoSums(device)
        self._actions: Any = None
        self._step: Callable[[], None] = self._step_simulator

    def reset(self, first_seed: int) -> None:
        simulator = self._simulator
        self._evaluations, self._seeds = simulator.evaluations, np.random.default_rng([first_seed, 5])
        observations, info = simulator.reset(seed=first_seed)
        self._reader.observations.batched(to_numpy(observations))  # for its checks, which steps do without
        self._observe(observations, info)
        for column in self.outcome.values():
            column.zero_()
        self.is_partial.fill_(self._spreads and simulator.spread_episodes(first_seed))
        self._drop_graph()

    def send(self, actions: Any) -> None:
        """The same tensors each time, nested like the action space."""
        self._actions = actions

    def receive(self) -> None:
        if self._evaluations == self._simulator.evaluations:
            self._step()
        else:  # an evaluation has borrowed the simulator, so this step is an invalid one that resets it
            self.reset(int(self._seeds.integers(MAX_FIRST_SEED)))

    def call(self, call: EnvCall) -> None:
        self._drop_graph()
        with torch.no_grad():
            call.apply(self._simulator.simulator)

    def drain_info(self, info: InfoSums, final_info: InfoSums) -> None:
        self._info.drain(info, final_info)

    def _drop_graph(self) -> None:
        """A reset or a call may replace the tensors that a graph reads, and the numbers that it holds."""
        self._step = self._step_simulator if self._compile == "eager" else self._try_step

    def _try_step(self) -> None:
        """A graph repeats only what the device does, so a step must change nothing else."""
        before = _attributes(self._simulator)
        with _HostReads() as reads:
            self._step_simulator()
        after, name = _attributes(self._simulator), type(self._simulator.simulator).__name__
        faults = [f"assigns `{key}`" for key in after if before.get(key) != after[key]]
        if faults := faults + [f"calls `{method}`" for method in reads.methods]:
            log.warning(
                "%s is not captured in a graph, because its step %s. Compute only with tensors, and change "
                "them in place, as with copy_.",
                *(name, faults[0]),
            )
            self._step, self._compile = self._step_simulator, "eager"
        else:
            self._step = RepeatedStep(self._step_simulator, self._device, self._compile)

    def _step_simulator(self) -> None:
        simulator, outcome = self._simulator, self.outcome
        if self._mode is AutoresetMode.NEXT_STEP:
            outcome["valid"].copy_(~(outcome["terminated"] | outcome["truncated"]))
        else:
            outcome["valid"].fill_(True)
        # Copies, since the simulator may keep or change them.
        actions = map_leaves(lambda one: one.to(simulator.device, copy=True), self._actions)
        observations, reward, terminated, truncated, info = simulator.step(actions)
        for name, values in (("reward", reward), ("terminated", terminated), ("truncated", truncated)):
            _store(outcome[name], values, f"its {name}")
        done = outcome["terminated"] | outcome["truncated"]
        self._read_info(info, done)
        is_same_step = self._mode is AutoresetMode.SAME_STEP
        self._store_final(info.get("final_obs") if is_same_step else observations, done)
        self._observe(observations, info, None if is_same_step else done)
        if self._mode is AutoresetMode.DISABLED and done.any():
            running = {name: mask.clone() for name, mask in self.mask.items()}
            self._observe(*simulator.reset(options={"reset_mask": done.to(simulator.device)}))
            for name, mask in running.items():  # each of the two allows everything where the other counts
                self.mask[name].copy_((self.mask[name] | ~done[:, None]) & mask)

    def _store_final(self, given: Any, done: Tensor) -> None:
        """The observation before the step stands in for one that is lost, and for NaN at a termination."""
        for name, part in self._parts.items():
            final, before = self.final_obs[name], self.obs[name]
            if given is None or is_listed(given):
                final.copy_(before)
                for row, one in enumerate(() if given is None else given):
                    if one is not None:
                        final[row] = torch.as_tensor(_leaf(one, part))
            else:
                _store(final, _leaf(given, part), part.name)
            if given is not None:
                is_usable = final.reshape(len(final), -1).isfinite().all(1) | ~self.outcome["terminated"]
                final.copy_(torch.where(_by_row(done & is_usable, final), final, before))

    def _observe(self, observations: Any, info: Mapping[str, Any], ended: Tensor | None = None) -> None:
        """The rows that have `ended` hold a last observation, on which no action follows."""
        for name, part in self._parts.items():
            _store(obs := self.obs[name], _leaf(observations, part), part.name)
            if ended is not None:
                obs.copy_(torch.where(_by_row(ended, obs), self.final_obs[name], obs))
        for mask in self.mask.values():
            given = leaves(find_mask(self._reader.mask_source, None, observations, info))
            _store(mask, torch.cat([torch.as_tensor(one).reshape(len(mask), -1) for one in given], 1), MASK)
            if ended is not None:
                mask |= ended[:, None]

    def _read_info(self, info: Mapping[str, Any], done: Tensor) -> None:
        if self._reader.refuses_late_mask:
            require_no_mask([info])
        final = info.get("final_info")  # of the step that ended an episode, when the same call resets
        for column, key in self._reader.signal_keys.items():
            signal = _signal(info, key, self._device)
            if final is not None:
                signal = torch.where(done, _signal(final, key, self._device), signal)
            self.outcome[column].copy_(signal)
        if (success := tensor_success(info if final is None else final, done)) is not None:
            self.success.copy_(success)
            self._has_success = True
        elif self._has_success:
            self.success.fill_(UNKNOWN_SUCCESS)
        self._info.add(info, self.outcome["valid"], done, self.is_partial)


class _HostReads(TorchFunctionMode):
    """Notes the methods that show a tensor's values to Python. On a CPU, a step's recorder misses them."""

    def __init__(self) -> None:
        self.methods: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in ("numpy", "tolist", "__array__", "__dlpack__"):
            self.methods.append(name)
        return func(*args, **(kwargs or {}))


def _leaf(observations: Any, part: ObservationPart) -> Any:
    try:
        return functools.reduce(operator.getitem, part.path, observations)
    except (KeyError, IndexError, TypeError):
        raise StepError(f"{part.name} is missing") from None


def _store(target: Tensor, values: Any, name: str) -> None:
    values = torch.as_tensor(values)
    if values.shape != target.shape and (values.numel(), *values.shape[:1]) != (target.numel(), len(target)):
        raise StepError(f"{name} has the shape {tuple(values.shape)}, but should have {tuple(target.shape)}")
    target.copy_(values.detach().reshape(target.shape))


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1))


def _signal(info: Mapping[str, Any], key: str, device: torch.device) -> Tensor:
    """[env] or []. It is 0 where the info lacks the key."""
    values, is_given = look_up(info, key)
    signal = (
        torch.full((), values, device=device)
        if isinstance(values, int | float)
        else torch.as_tensor(values).to(device)
    )
    signal = signal.reshape(-1).float()
    return signal if is_given is True else torch.where(torch.as_tensor(is_given).to(device), signal, 0.0)


def _attributes(simulator: BatchedSimulator) -> dict[str, object]:
    """What identifies the tensors and numbers that the simulator and its wrappers hold."""
    return {
        name: (id(value), value.data_ptr()) if isinstance(value, Tensor) else value
        for layer in simulator.layers
        for name, value in getattr(layer, "__dict__", {}).items()
        if isinstance(value, Tensor | int | float)
    }
