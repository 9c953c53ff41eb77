"""ATen's operations that join tensors or pick from them, as copies and for the kernel in gather.cpp."""

from collections.abc import Callable
from dataclasses import replace

from distrl.compute.cpu.instructions import Call, Word
from distrl.compute.cpu.schedule import LoopFusion
from distrl.compute.cpu.views import INT64, TensorView, Unsupported, ViewList, coalesced
from distrl.compute.program import Program, decode


def _cat(schedule: LoopFusion, outs: ViewList, pieces: ViewList, axis: int) -> None:
    (out,), start = outs, 0
    axis %= len(out.shape)
    for piece in pieces:
        schedule.assign(out.narrowed(axis, start, piece.shape[axis]), piece)
        start += piece.shape[axis]


def joined_in_place(program: Program) -> dict[int, tuple[int, int]]:
    """Maps each piece of a `cat` that can be computed directly in the result to (result's storage, offset).

    That saves copying the pieces of a gradient. Neither storage may ever be changed in place.
    """
    layouts, locations = program.layouts, dict[int, tuple[int, int]]()
    fixed = {layouts[slot].storage for slot in (*program.inputs, *program.changed_slots())}
    dtypes = {layout.storage: layout.dtype for layout in layouts.values()}
    fixed |= {layout.storage for layout in layouts.values() if layout.dtype != dtypes[layout.storage]}
    for _, args, _, (slot, *_) in (one for one in program.operations if one[0] == "aten.cat.default"):
        if slot is None or len((out := layouts[slot]).shape) != 1 or out.storage in fixed:
            continue
        start = out.offset
        for piece in decode(args[0], layouts):
            is_whole = piece.strides == (1,) and piece.shape[0] * out.dtype.itemsize == piece.storage_bytes
            if is_whole and piece.dtype == out.dtype and piece.storage not in fixed:
                locations.setdefault(piece.storage, (out.storage, start))
            start += piece.shape[0]
    return locations


def _stack(schedule: LoopFusion, outs: ViewList, pieces: ViewList, axis: int) -> None:
    for index, piece in enumerate(pieces):
        schedule.assign(outs[0].selected(axis % len(outs[0].shape), index), piece)


def _select_backward(
    schedule: LoopFusion, outs: ViewList, g: TensorView, shape: list[int], axis: int, index: int
) -> None:
    schedule.assign(outs[0], 0)
    schedule.assign(outs[0].selected(axis % len(shape), index % shape[axis]), g)


def _slice_backward(
    schedule: LoopFusion,
    outs: ViewList,
    g: TensorView,
    shape: list[int],
    axis: int,
    start: int,
    stop: int,
    step: int,
) -> None:
    if step != 1:
        raise Unsupported
    first = range(shape[axis])[start:stop][0]
    schedule.assign(outs[0], 0)
    schedule.assign(outs[0].narrowed(axis % len(shape), first, g.shape[axis]), g)


def _gather(
    schedule: LoopFusion, out: TensorView, x: TensorView, axis: int, index: TensorView, span: int, wraps: bool
) -> None:
    """`index` is shaped like `out`, where `span` axes stand for that one of `x`."""
    if index.dtype != INT64 or not x.shape:
        raise Unsupported
    source = replace(x.spliced(axis, axis + 1, out.shape[axis : axis + span]), shape=out.shape)
    (*shape, run), strides = coalesced([out, source, index], 4)
    if [own.pop() for own in strides] != [1, 1, 0]:  # the last axis is not one item to copy
        (shape, strides), run = coalesced([out, source, index], 3), 1
    words: list[Word] = [*shape]
    for view, own in zip((out, source, index), strides, strict=True):
        words += [view, *(stride * view.dtype.itemsize for stride in own)]
    size, length = x.dtype.itemsize, x.shape[axis]
    words += [x.strides[axis] * size, -length if wraps else 0, length, run * size]
    schedule.append(Call("gather", words, [x, index], [out]))


def _take(
    schedule: LoopFusion, out: TensorView, x: TensorView, axis: int, index: TensorView, wraps: bool
) -> None:
    """The axes of `index` take the place of `axis`."""
    span = len(index.shape)
    spread = index.spliced(span, span, x.shape[axis + 1 :]).spliced(0, 0, x.shape[:axis])
    _gather(schedule, out, x, axis, spread, span, wraps)


def _index_select(schedule: LoopFusion, outs: ViewList, x: TensorView, axis: int, index: TensorView) -> None:
    _take(schedule, outs[0], x, axis % max(len(x.shape), 1), index.expanded([index.size]), False)


def _index(schedule: LoopFusion, outs: ViewList, x: TensorView, indices: list[TensorView | None]) -> None:
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) > 1:
        raise Unsupported
    _take(schedule, outs[0], x, *given[0], True)


def _gather_along(
    schedule: LoopFusion, outs: ViewList, x: TensorView, axis: int, index: TensorView, _: bool
) -> None:
    if len(x.shape) != len(index.shape):
        raise Unsupported
    _gather(schedule, outs[0], x, axis % max(len(x.shape), 1), index, 1, False)


RULES: dict[str, Callable[..., None]] = {
    "aten.cat.default": _cat,
    "aten.stack.default": _stack,
    "aten.select_backward.default": _select_backward,
    "aten.slice_backward.default": _slice_backward,
    "aten.index_select.default": _index_select,
    "aten.index.Tensor": _index,
    "aten.gather.default": _gather_along,
}
