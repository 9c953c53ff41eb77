"""The tensors that an actor on the learner's device writes steps into, and cuts fragments from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.actor.buffer import buffer_rows, cut_steps, require_finite_rewards
from distrl.compute.device import supported_dtype
from distrl.compute.transfer import read_back
from distrl.core.arrays import on_host, select
from distrl.core.fragment import FragmentSpec
from distrl.core.interfaces import Tensors
from distrl.core.specs import MASK, ArraySpec
from distrl.envs.masks import MaskReader
from distrl.envs.results import StepError

_FLAGS = ("terminated", "truncated", "valid")
_EPISODE_SUMS = {"episode_return": ArraySpec((), "float64"), "episode_length": ArraySpec((), "int64")}
_EPISODE_COLUMNS = _EPISODE_SUMS | {"episode_success": ArraySpec((), "float32")}


class TensorBuffer:
    """`RolloutBuffer` in shapes that do not depend on the data, so that a graph can write to it.

    The row to write is a tensor too. Every step has room for a final observation and an episode's sums, and
    `cut` keeps those of the steps that ended an episode.
    """

    def __init__(self, spec: FragmentSpec, device: torch.device, masks: MaskReader | None) -> None:
        self._spec, self._masks = spec, masks
        self._before, self._rows = buffer_rows(spec)
        finals = {f"final_{name}": one for name, one in spec.observations.items()}
        self._tensors: Tensors = {}
        for name, (shape, dtype) in {
            **spec.observations,
            **spec.columns,
            **finals,
            **_EPISODE_COLUMNS,
        }.items():
            size = self._rows + (name in spec.observations), spec.envs, *shape
            stored = supported_dtype(getattr(torch, dtype), device)
            self._tensors[name] = torch.zeros(size, dtype=stored, device=device)
        self._row = torch.zeros(1, dtype=torch.int64, device=device)
        self._sums = {name: torch.zeros_like(self._tensors[name][0]) for name in _EPISODE_SUMS}  # still open
        self._is_first = True

    def begin(self, obs: Tensors) -> range:
        """Starts a fragment, which overwrites the last one, and returns the rows to fill."""
        length, kept = self._spec.length, self._rows - self._spec.length
        for name, tensor in self._tensors.items() if kept else ():
            if not self._is_first:
                tensor[:kept] = tensor[length : self._rows].clone()
            elif name in obs:  # invalid rows, with observations that every connector can take
                tensor[:kept] = obs[name]
        first, self._is_first = self._before if self._is_first else kept, False
        self._row.fill_(first)
        return range(first, self._rows)

    def write(self, columns: Mapping[str, Tensor]) -> None:
        for name, values in columns.items():
            tensor = self._tensors[name]
            tensor.index_copy_(0, self._row, values.to(tensor.dtype)[None])

    def end_step(self, outcome: Tensors, final_obs: Tensors, success: Tensor, is_partial: Tensor) -> None:
        """Stores what a step led to, and moves to the next row. An invalid step abandons its episode."""
        valid, done = outcome["valid"], outcome["terminated"] | outcome["truncated"]
        returns, lengths = self._sums.values()
        returns.copy_(torch.where(valid, returns + outcome["reward"], 0.0))
        lengths.copy_((lengths + 1) * valid)
        sums = {
            "episode_return": returns,
            "episode_length": lengths * ~is_partial,
            "episode_success": success,
        }
        self.write(outcome | sums | {f"final_{name}": one for name, one in final_obs.items()})
        for open_episodes in (returns, lengths, is_partial):
            open_episodes.masked_fill_(done, 0)
        self._row += 1

    def cut(self) -> dict[str, Any]:
        """Returns the fragment's columns. Those that stay tensors are valid until the next `begin`.

        The one read-back is here. From the flags the host lays out the batch or the replay, and it follows
        the rewards' scale and the episodes' returns.
        """
        spec, tensors = self._spec, self._tensors
        first, end = self._before, self._before + spec.length
        small = [
            name for name in tensors if name.startswith("reward") or name in (*_FLAGS, *_EPISODE_COLUMNS)
        ]
        read = read_back({name: tensors[name] for name in small} | {"is_faulty": self._is_faulty()})
        if read.pop("is_faulty"):
            self._explain_fault()
        columns: dict[str, Any] = tensors | read
        done = read["terminated"] | read["truncated"]
        columns["continues"] = read["valid"] & ~done
        arrays = cut_steps(spec, columns, first)
        for name in spec.observations:
            arrays[name], final = tensors[name][first : end + 1], tensors[f"final_{name}"]
            arrays[f"final_{name}"] = select(final[first:end], done[first:end])
            if rows := spec.ahead.get(name):
                ends = (tensors["terminated"] | tensors["truncated"])[end : end + rows]
                following = tensors[name][end + 1 : end + 1 + rows]
                ends = ends.view(*ends.shape, *[1] * (following.dim() - 2))
                arrays[f"ahead/{name}"] = torch.where(ends, final[end : end + rows], following)
        require_finite_rewards(arrays)
        for name, (_, dtype) in _EPISODE_COLUMNS.items():
            arrays[name] = read[name][first:end][done[first:end]].astype(dtype)
        return arrays

    def _observations(self) -> Tensors:
        names = [key for name in self._spec.observations for key in (name, f"final_{name}")]
        return {name: self._tensors[name] for name in names if self._tensors[name].is_floating_point()}

    def _is_faulty(self) -> Tensor:
        """Whether an observation may not be finite, or a mask forbids every action."""
        faults = [self._row.new_zeros((), dtype=torch.bool)]
        faults += [~one.sum().isfinite() for one in self._observations().values()]
        if self._masks:
            branches = self._tensors[MASK][self._before :].split(list(self._masks.branches), 2)
            faults += [~one.any(2).all() for one in branches]
        return torch.stack(faults).any()

    def _explain_fault(self) -> None:
        for name, tensor in self._observations().items():
            values = on_host(tensor).reshape(len(tensor) * self._spec.envs, -1)
            for row, index in np.argwhere(~np.isfinite(values))[:1]:
                raise StepError(
                    f"the observation of environment {row % self._spec.envs} holds "
                    f"{'NaN' if np.isnan(values[row, index]) else 'infinity'}, at index {index} of the "
                    f"column '{name.removeprefix('final_')}'"
                )
        if self._masks:
            masks = on_host(self._tensors[MASK][self._before :].flatten(0, 1))
            self._masks.batched(masks, np.ones(len(masks), bool))
