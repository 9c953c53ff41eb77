"""Turns a recorded program into instructions. What no kernel can do is left to torch, on the same buffers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distrl.compute.cpu import convolutions, indexing, products, reductions
from distrl.compute.cpu.formulas import formula_for
from distrl.compute.cpu.instructions import Call, TorchCall
from distrl.compute.cpu.schedule import Instruction, LoopFusion
from distrl.compute.cpu.views import Buffer, TensorView, Unsupported, ViewList
from distrl.compute.fusions import ADAM
from distrl.compute.program import Operation, Program, decode, in_schema_order, instances_in, operation_named
from distrl.compute.torch_internals import schema_of


def _adam(schedule: LoopFusion, _: ViewList, *arguments: Any) -> None:
    """See `Adam` in adam.cpp."""
    *changed, gradient, scales, constants = arguments
    reads = [schedule.stored(one, one.shape) for one in (gradient, scales)]
    reads.append(TensorView.of(torch.tensor(constants, dtype=torch.float32)))
    schedule.append(Call("adam", [*changed, *reads, gradient.size], reads, changed))


# Each gets the schedule, the views of its results, and all arguments of its operation's schema.
_RULES: dict[str, Callable[..., None]] = {
    **convolutions.RULES,
    **indexing.RULES,
    **products.RULES,
    **reductions.RULES,
    ADAM: _adam,
}


def lowered(program: Program, inputs: Sequence[Tensor]) -> tuple[list[Instruction], TensorView]:
    """The instructions, which work in the memory of `inputs`, and the view of the result."""
    buffers = {layout.storage: Buffer(layout.storage_bytes) for layout in program.layouts.values()}
    for slot, tensor in zip(program.inputs, inputs, strict=True):
        buffers[program.layouts[slot].storage].storage = tensor.untyped_storage()
    locations, views = indexing.joined_in_place(program), dict[int | None, TensorView]()
    for slot, layout in program.layouts.items():
        storage, offset = layout.storage, layout.offset
        while storage in locations:
            storage, offset = locations[storage][0], offset + locations[storage][1]
        views[slot] = TensorView(buffers[storage], offset, layout.shape, layout.strides, layout.dtype)

    def is_supported(fusion: Operation) -> bool:
        used = instances_in(decode(fusion[1], views), TensorView)
        return fusion[0] in _RULES and all(view.dtype == torch.float32 and view.size for view in used)

    schedule = LoopFusion()
    known = {program.layouts[slot].storage for slot in program.inputs}
    for name, args, kwargs, results in products.with_relus_fused(program.fused(is_supported), views):
        storages = [None if slot is None else program.layouts[slot].storage for slot in results]
        outs = [views.get(slot) for slot in results]
        new = [None if storage in known else out for storage, out in zip(storages, outs, strict=True)]
        known.update(storage for storage in storages if storage is not None)
        named = {key: decode(value, views) for key, value in kwargs.items()}
        _lower(schedule, name, decode(args, views), named, outs, new)
    return schedule.instructions, views[program.output]


def _lower(
    schedule: LoopFusion,
    name: str,
    args: list[Any],
    kwargs: dict[str, Any],
    outs: list[Any],
    new: list[TensorView | None],
) -> None:
    """`new` are those of the `outs` that are no view of an argument."""
    if "." not in name:  # a fusion
        _RULES[name](schedule, outs, *args)
        return
    operation = operation_named(name)
    arguments = in_schema_order(operation, args, kwargs)
    only_views = not schema_of(operation).is_mutable or torch.Tag.inplace_view in operation.tags
    if only_views and any(outs) and not any(new):
        return
    if all(view.size for view in instances_in([arguments, outs], TensorView)):
        with contextlib.suppress(Unsupported):  # until its last step, a rule changes only new buffers
            if formula := formula_for(name):
                schedule.assign(outs[0], formula(*arguments))
                return
            if name in _RULES:
                _RULES[name](schedule, outs, *arguments)
                return
    schedule.append(TorchCall(operation, args, kwargs, new))
