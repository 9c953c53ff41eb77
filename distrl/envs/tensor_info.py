"""Reads the tensors in a simulator's `info` on their device, for the metrics."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.compute.transfer import read_back
from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.envs.info import (
    MAX_DEPTH,
    MAX_INFO_NAMES,
    InfoSums,
    batched_success,
    has_log,
    logged_success,
    success_key,
)


class TensorInfoSums:
    """Gives the names and means of `InfoSums`, in a few operations a step for any number of names.

    It keeps two kinds of sums: over every step, and over the steps that ended an episode.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_host = device, (InfoSums(), InfoSums())
        # For names that come together, and their number of kinds: [sum or count, name, kind]
        self._sums: dict[tuple[tuple[str, ...], int], Tensor] = {}

    def add(self, info: Mapping[str, Any], valid: Tensor, done: Tensor, is_partial: Tensor) -> None:
        """Adds the statistics under `log`, and each environment's values. The flags are [env]."""
        if has_log(info):
            self._add_log(info["log"])
            info = {name: one for name, one in info.items() if name != "log"}
        # With same-step resets, the info of an ended episode's last step is under "final_info".
        final, every = info.get("final_info"), np.ones(len(done), bool)
        self._on_host[0].add_batched(info, every)  # those that are arrays; the host does not know `done`
        if final:
            self._on_host[0].add_batched(final, every)
            flagged = {
                key: one for key, one in final.items() if f"_{key}" in final or str(key).startswith("_")
            }
            self._on_host[1].add_batched(flagged, every)
        if found := list(_by_environment(info, done)):
            self._add_each(found, [valid, done & ~is_partial] if final is None else [valid & ~done])
        if found := list(_by_environment(final or {}, done)):
            self._add_each(found, [done, done & ~is_partial])

    def drain(self, *into: InfoSums) -> None:
        """Moves each kind of sums to its place."""
        for target, sums in zip(into, self._on_host, strict=True):
            target.merge(sums.drain(), sums.overflowed)
        if not self._sums:
            return
        arrays = read_back({str(number): one for number, one in enumerate(self._sums.values())})
        for ((names, _), tensor), array in zip(self._sums.items(), arrays.values(), strict=True):
            for target, pairs in zip(into, array.T.tolist(), strict=False):
                target.merge({name: one for name, one in zip(names, pairs, strict=True) if one[1]}, False)
            tensor.zero_()
        if len(self._sums) > MAX_INFO_NAMES:  # names that keep changing; a graph has only a few sets
            self._sums.clear()

    def _add_log(self, log: Mapping[Any, Any]) -> None:
        tensors = {str(name): one for name, one in log.items() if isinstance(one, Tensor)}
        others = {name: one for name, one in log.items() if str(name) not in tensors}
        self._on_host[0].add_log(others)
        self._on_host[1].add_log(logged_success(others))
        means = {
            name.removeprefix("/"): (one.float().mean() if one.dim() else one).to(self._device)
            for name, one in tensors.items()
        }
        if means:
            self._add(tuple(means), torch.stack(list(means.values()))[:, None], None)
        for name, mean in logged_success(means).items():
            self._add((name,), mean.reshape(1, 1), mean.new_ones((1, 2, 1), dtype=torch.bool))

    def _add_each(self, found: list[tuple[str, Tensor, Tensor | None]], kinds: list[Tensor]) -> None:
        """`kinds` flags the environments that count, for the first kind of sums or for both."""
        names, values, given = zip(*found, strict=True)
        counted = torch.stack(kinds)[None]
        if any(one is not None for one in given):
            every = torch.ones_like(kinds[0])
            counted = counted & torch.stack([every if one is None else one for one in given])[:, None]
        self._add(names, torch.stack([one.to(self._device) for one in values]), counted)

    def _add(self, names: tuple[str, ...], values: Tensor, counted: Tensor | None) -> None:
        """values: [name, sample]; counted: [name or 1, kind, sample]"""
        values = values.detach().float()[:, None]
        counted = values.isfinite() if counted is None else counted & values.isfinite()
        if (key := (names, counted.shape[1])) not in self._sums:
            self._sums[key] = values.new_zeros(2, *counted.shape[:2])
        self._sums[key] += torch.stack([torch.where(counted, values, 0.0), counted.float()]).sum(3)


def tensor_success(info: Mapping[str, Any], like: Tensor) -> Tensor | None:
    """`batched_success` as a tensor [env], on the device of `like` [env]."""
    if not (key := success_key(info)):
        return None
    if not isinstance(values := info[key], Tensor):
        found = batched_success(info, len(like))
        return None if found is None else torch.as_tensor(found, device=like.device)
    if values.numel() != len(like):
        return None
    numbers = values.detach().reshape(-1).to(like.device).float()
    if values.dtype != torch.bool:
        numbers = torch.where(numbers.isnan(), UNKNOWN_SUCCESS, numbers.clamp(0, 1))
    given = info.get(f"_{key}")
    return numbers if given is None else torch.where(given.to(like.device), numbers, UNKNOWN_SUCCESS)


def _by_environment(
    info: Mapping[Any, Any], like: Tensor, prefix: str = ""
) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Yields names, values [env], and any flags `_key` of the environments that gave `key`."""
    for key, value in info.items():
        if str(key).startswith("_") or key in ("final_obs", "final_info"):
            continue
        if isinstance(value, dict) and prefix.count(".") < MAX_DEPTH:
            yield from _by_environment(value, like, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and value.shape == like.shape:
            given = info.get(f"_{key}")
            yield f"{prefix}{key}", value, None if given is None else given.to(like.device)
