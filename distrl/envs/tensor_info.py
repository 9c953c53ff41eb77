"""Sums the tensors in a simulator's `info` on their device, for the metrics."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import read_back
from distrl.envs.info import MAX_DEPTH, MAX_INFO_NAMES, InfoSums, has_log


class TensorInfoSums:
    """Gives the names and means of `InfoSums`, in a few operations a step for any number of names."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_host = device, InfoSums()
        self._sums: dict[tuple[str, ...], Tensor] = {}  # for names that come together, [sum or count, name]

    def add(self, info: Mapping[str, Any], counted: Tensor) -> None:
        """Adds the statistics under `log`, and the rows `counted` [env] of each environment's values."""
        if has_log(info):
            tensors = {str(name): one for name, one in info["log"].items() if isinstance(one, Tensor)}
            self._on_host.add_log(
                {name: one for name, one in info["log"].items() if str(name) not in tensors}
            )
            means = {
                name.removeprefix("/"): (one.float().mean() if one.dim() else one).to(self._device)
                for name, one in tensors.items()
            }
            if means:
                self._add(tuple(means), torch.stack(list(means.values()))[:, None], None)
            info = {name: one for name, one in info.items() if name != "log"}
        self._on_host.add_batched(info, np.ones(len(counted), bool))  # those that are arrays
        if found := list(_by_environment(info, counted)):
            names, values, flags = zip(*found, strict=True)
            self._add(names, torch.stack([one.to(self._device) for one in values]), torch.stack(flags))

    def drain(self, into: InfoSums) -> None:
        into.merge(self._on_host.drain(), self._on_host.overflowed)
        if not self._sums:
            return
        arrays = read_back({str(number): one for number, one in enumerate(self._sums.values())})
        for (names, sums), array in zip(self._sums.items(), arrays.values(), strict=True):
            into.merge(
                {name: one for name, one in zip(names, array.T.tolist(), strict=True) if one[1]}, False
            )
            sums.zero_()
        if len(self._sums) > MAX_INFO_NAMES:  # names that keep changing; a graph has only one or two sets
            self._sums.clear()

    def _add(self, names: tuple[str, ...], values: Tensor, counted: Tensor | None) -> None:
        """values, counted: [name, sample]"""
        values = values.detach().float()
        counted = values.isfinite() if counted is None else counted & values.isfinite()
        if names not in self._sums:
            self._sums[names] = values.new_zeros(2, len(names))
        self._sums[names] += torch.stack([torch.where(counted, values, 0.0), counted.float()]).sum(2)


def _by_environment(
    info: Mapping[Any, Any], counted: Tensor, prefix: str = ""
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields names, values [env] and which of them count. `_key` flags the environments that gave `key`."""
    for key, value in info.items():
        if str(key).startswith("_") or key in ("final_obs", "final_info"):
            continue
        if isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
            yield from _by_environment(value, counted, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and value.shape == counted.shape:
            given = info.get(f"_{key}")
            yield f"{prefix}{key}", value, counted if given is None else counted & given.to(counted.device)
