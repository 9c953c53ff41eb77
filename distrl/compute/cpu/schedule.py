"""Puts instructions in order, and fuses element-wise steps into loops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from distrl.compute.cpu.instructions import LOOP_AXES, Call, Loop, TorchCall
from distrl.compute.cpu.views import INT64, Buffer, Formula, Operand, TensorView, Unsupported, cast, dtype_of

Instruction = Call | Loop | TorchCall


class LoopFusion:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        # The instruction's index, the view, and whether it is written.
        self._uses: dict[Buffer, list[tuple[int, TensorView, bool]]] = defaultdict(list)
        self._constants: dict[str, TensorView] = {}

    def append(self, call: Call | TorchCall) -> None:
        # Some of torch's operations change an argument without saying so.
        reads, writes = (call.reads, call.writes) if isinstance(call, Call) else ([], call.views())
        self._record_uses(len(self.instructions), reads, writes)
        self.instructions.append(call)

    def assign(self, out: TensorView, value: Operand) -> None:
        """`out[...] = value`, which is broadcast and cast."""
        axes, known = out.memory_order(), dict[Formula, TensorView]()
        if len(axes) > LOOP_AXES:
            raise Unsupported
        target = out.along(axes)

        def computed(x: Operand, into: TensorView | None = None) -> TensorView:
            if not isinstance(x, Formula):
                return self._in_memory(x).expanded(out.shape).along(axes)
            if x not in known:
                operands = [computed(operand) for operand in x.operands]
                known[x] = into or TensorView.new(target.shape, x.dtype)
                self._add_step(x.step, known[x], operands)
            return known[x]

        if isinstance(value, TensorView) and value.expanded(out.shape).along(axes) == target:
            return
        value = cast(value, out.dtype)
        if not isinstance(value, Formula):
            value = Formula("copy_integers" if out.dtype == INT64 else "copy", (value,), out.dtype)
        if out.size:
            computed(value, target)

    def stored(self, value: Operand, shape: Sequence[int]) -> TensorView:
        """`value` as a contiguous view of this shape."""
        if isinstance(value, TensorView) and value.shape == tuple(shape) and value.is_contiguous:
            return value
        self.assign(out := TensorView.new(shape, dtype_of(value)), value)
        return out

    def _in_memory(self, x: Operand) -> TensorView:
        if isinstance(x, TensorView):
            return x
        if (key := repr(x)) not in self._constants:
            self._constants[key] = TensorView.of(torch.tensor(x, dtype=dtype_of(x)))
        return self._constants[key]

    def _add_step(self, name: str, out: TensorView, operands: Sequence[TensorView]) -> None:
        """Adds it to the last loop that it depends on, or to the very last loop, or else to a new one.

        A single number is computed as early as it can be, so that it does not come between two loops.
        """
        earlier = list(self._dependencies(operands, out))
        barrier = max((index for index, is_same in earlier if not is_same), default=-1)
        latest, last = max((index for index, _ in earlier), default=-1), len(self.instructions) - 1
        for index in (latest, last) if out.shape else range(latest, last + 1):
            loop = self.instructions[index] if index > barrier else None
            if isinstance(loop, Loop) and loop.shape == out.shape:
                break
        else:
            index, loop = last + 1, Loop(out.shape)
            self.instructions.append(loop)
        loop.steps.append((name, out, operands))
        self._record_uses(index, operands, [out])

    def _dependencies(self, reads: Sequence[TensorView], write: TensorView) -> Iterator[tuple[int, bool]]:
        """Each instruction that must come first, and whether it uses the memory through the same view."""
        for view, is_written in ((write, True), *((view, False) for view in reads)):
            for index, other, was_written in self._uses[view.buffer]:
                if (is_written or was_written) and view.may_overlap(other):
                    yield index, view == other

    def _record_uses(self, index: int, reads: Sequence[TensorView], writes: Sequence[TensorView]) -> None:
        for views, is_written in ((reads, False), (writes, True)):
            for view in views:
                self._uses[view.buffer].append((index, view, is_written))
