"""A network's inputs, scaled and stacked on its device from observations that were uploaded as stored."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from distrl.core.fragment import Fragment
from distrl.core.interfaces import Tensors
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.parameters import prefixed, section
from distrl.core.specs import MASK, Arrays, rows_of
from distrl.core.views import BoundView


class DeviceInputs:
    """`InputBuilder` on a device. Upload `stored(batch)` and `current(batch)`, then call it with them."""

    def __init__(self, builder: InputBuilderProtocol) -> None:
        self._builder = builder
        self._only_scales = builder.scalings() is not None

    def stored(self, batch: Fragment) -> Arrays:
        """The part that does not depend on what connectors have learned. Any thread can ask for it."""
        found = self._builder.locate(batch)
        arrays = {
            "points": np.arange(found.points.start, found.points.stop),
            **prefixed("steps", found.steps),
            **prefixed("rows", found.rows),
            **prefixed("in_episode", found.in_episode),
            **({MASK: rows_of(batch[MASK])} if MASK in batch.arrays else {}),
        }
        for name, pieces in found.observations.items() if self._only_scales else ():
            arrays |= {f"piece/{number}/{name}": piece for number, piece in enumerate(pieces)}
        return arrays

    def current(self, batch: Fragment) -> Arrays:
        """The normalisers' statistics. If a user's connector learns, what it computes on the host instead."""
        if (scalings := self._builder.scalings()) is not None:
            return {f"scaling/{n}": np.stack([one.mean, one.scale]) for n, one in enumerate(scalings)}
        pieces = self._builder.locate(batch).observations
        return prefixed(
            "piece/0", self._builder.transform({name: np.concatenate(own) for name, own in pieces.items()})
        )

    def __call__(self, uploaded: Mapping[str, Tensor], steps: Tensors) -> Tensors:
        """Fills `steps` [time * env, ...], and returns the bootstraps."""
        tables, bootstraps = self._observation_tables(uploaded) | section("steps", uploaded), {}
        for name, target in steps.items():
            count = len(target)
            if name == MASK:
                target.copy_(uploaded[MASK])
            elif (view := self._builder.views.get(name)) is None:
                torch.index_select(tables[name], 0, uploaded["points"][:count], out=target)
                bootstraps[name] = tables[name].index_select(0, uploaded["points"][count:])
            else:
                rows, in_episode = uploaded[f"rows/{name}"], uploaded.get(f"in_episode/{name}")
                bootstraps[name] = target.new_empty(len(rows) - count, *target.shape[1:])
                for points, out in ((slice(count), target), (slice(count, None), bootstraps[name])):
                    flags = None if in_episode is None else in_episode[points]
                    present(view, tables[view.column], rows[points], flags, out)
        return {name: values for name, values in bootstraps.items() if len(values)}

    def _observation_tables(self, uploaded: Mapping[str, Tensor]) -> Tensors:
        pieces: dict[str, list[Tensor]] = {}
        for key, piece in section("piece", uploaded).items():
            pieces.setdefault(key.partition("/")[2], []).append(piece)
        tables = {name: torch.cat(own) for name, own in pieces.items()}
        for number, scaling in enumerate(self._builder.scalings() or ()):
            mean, scale = uploaded[f"scaling/{number}"]
            tables[scaling.column].sub_(mean).mul_(scale).clamp_(-scaling.clip, scaling.clip)
        return tables


def present(view: BoundView, table: Tensor, rows: Tensor, in_episode: Tensor | None, out: Tensor) -> None:
    """`view.present(table[rows], in_episode)` into `out`. rows and in_episode are [point, shift]."""
    if view.source.kind == "image":  # frame by frame is quicker than one transposition, and needs less room
        for channels, frames in zip(out.chunk(rows.shape[1], -1), rows.unbind(1), strict=True):
            channels.copy_(table.index_select(0, frames))
        return
    values = table.reshape(len(table), -1)
    if view.column == "action" and (branches := view.actions.branches):
        choices = [
            values[:, n, None] == torch.arange(size, device=table.device) for n, size in enumerate(branches)
        ]
        values = torch.cat([*choices, values[:, len(branches) :]], 1)
    values = view.scale.scaled(values[rows]) if view.scale else values[rows]
    out.copy_((values if in_episode is None else values * in_episode[..., None]).view(out.shape))
