"""What a native step is made of: fused loops, calls of other kernels, and operations left to torch."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distrl.compute.cpu.views import Buffer, TensorView, coalesced
from distrl.compute.program import as_list, instances_in

LOOP_AXES = 4

# An argument of a kernel: a number, or the address of a view or of a symbol in the library.
Word = int | TensorView | str
LoopStep = tuple[str, TensorView, Sequence[TensorView]]  # name, result, operands


@dataclass
class Call:
    kernel: str
    arguments: Sequence[Word]
    reads: Sequence[TensorView]
    writes: Sequence[TensorView]

    def views(self) -> list[TensorView]:
        return [*self.reads, *self.writes]


@dataclass
class Loop:
    """Element-wise steps on views of one shape. Two of its views are equal, disjoint or both read-only."""

    shape: tuple[int, ...]
    steps: list[LoopStep] = field(default_factory=list)

    def views(self) -> list[TensorView]:
        return [view for _, out, operands in self.steps for view in (*operands, out)]

    def reusable_buffers(
        self, ending: Container[Buffer], starting: Container[Buffer]
    ) -> dict[Buffer, Buffer]:
        """Maps a buffer first used here to one last used here, which it can overwrite value by value."""
        uses: dict[Buffer, list[tuple[int, TensorView]]] = defaultdict(list)
        for index, (_, out, operands) in enumerate(self.steps):
            for view in (*operands, out):
                uses[view.buffer].append((index, view))
        uniform = {buffer: own for buffer, own in uses.items() if len({view for _, view in own}) == 1}
        written = {out.buffer for _, out, _ in self.steps}
        spare = [own[-1] for buffer, own in uniform.items() if buffer in ending and buffer not in written]
        reused = {}
        for start, view in (own[0] for buffer, own in uniform.items() if buffer in starting):
            for end, old in spare:
                is_alike = old.buffer.size == view.buffer.size and replace(old, buffer=view.buffer) == view
                if is_alike and end <= start:
                    reused[view.buffer] = old.buffer
                    spare.remove((end, old))
                    break
        return reused

    def as_call(self, in_memory: Container[Buffer]) -> Call:
        """Views of the other buffers exist only as registers. See `Loop` in loop.cpp."""
        is_read: dict[TensorView, bool] = {}
        last_use: dict[TensorView, int] = {}
        for index, (_, out, operands) in enumerate(self.steps):
            for view in (*operands, out):
                is_read.setdefault(view, view in operands)
                last_use[view] = index
        bound = [view for view in is_read if view.buffer in in_memory]
        written = {out for _, out, _ in self.steps}
        shape, strides = coalesced(bound or [TensorView.new(())], LOOP_AXES)
        words: list[Word] = []
        for view, own in zip(bound, strides, strict=False):
            words += [view, *own, view.dtype.itemsize, is_read[view], view in written]
        registers, free, count = {view: n for n, view in enumerate(bound)}, list[int](), len(bound)
        for index, (name, out, operands) in enumerate(self.steps):
            for view in (*operands, out):
                if view not in registers:
                    registers[view], count = (free.pop(), count) if free else (count, count + 1)
            words += [f"step_{name}", *(registers[view] for view in (out, *operands, out, out)[:4])]
            done = [view for view in dict.fromkeys((*operands, out)) if last_use[view] == index]
            free += [registers[view] for view in done if registers[view] >= len(bound)]
        return Call("loop", [*shape, len(bound), count, len(self.steps), *words], bound, [])


@dataclass
class TorchCall:
    operation: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    results: Sequence[TensorView | None]  # None for one that needs no copy

    def views(self) -> list[TensorView]:
        return instances_in([self.args, self.kwargs, self.results], TensorView)

    def bound(self) -> Callable[[], None]:
        """A function that makes the call. The buffers must have their memory by now."""
        args, kwargs = _tensors(self.args), {key: _tensors(value) for key, value in self.kwargs.items()}
        targets = [(index, view.tensor()) for index, view in enumerate(self.results) if view]

        def run() -> None:
            results = as_list(self.operation(*args, **kwargs))
            for index, target in targets:
                target.copy_(results[index])

        return run


def _tensors(value: Any) -> Any:
    if isinstance(value, list):
        return [_tensors(item) for item in value]
    return value.tensor() if isinstance(value, TensorView) else value
