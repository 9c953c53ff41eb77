"""Handles code that reads a tensor's values into Python, as `if` and `.item()` do.

torch.export runs the code on tensors that have no values. A read that depends on the input is therefore
refused. A read of weights, buffers or constants is answered with the value from an ordinary run.
"""

import traceback
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from distrl.compute.program import instances_in
from distrl.core.errors import InputError

_TORCH = Path(torch.__file__).parent
_VARIES = object()  # in place of a value that depends on the input

_READS_VALUES = frozenset(
    {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__", "__array__"}
    | {"__dlpack__", "item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)
_USES_ONLY_THE_SHAPE = frozenset(  # of their first argument
    {"new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like"}
)


class ValueReads(TorchFunctionMode):
    """Enter it twice: for an ordinary run, in which it follows the `inputs`, and then for the export."""

    def __init__(self, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        # By memory, which views share. The tensors stay alive, so that no address is used twice.
        self._varying = {_memory(one): one for one in inputs}
        self._values: dict[tuple[str, str], deque[Any]] = defaultdict(deque)  # by line and function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        stack = traceback.extract_stack() if name in _READS_VALUES else None
        if torch.compiler.is_exporting():
            if not stack or not (values := self._values[_users_line(stack), name]):
                return func(*args, **kwargs)
            if values[0] is _VARIES:
                raise branch_refusal(stack)
            return values.popleft()
        result = func(*args, **kwargs)
        used = instances_in((args, kwargs), Tensor)[name in _USES_ONLY_THE_SHAPE :]
        if varies := any(_memory(one) in self._varying for one in used):
            written = args[0] if name == "__setitem__" else result
            self._varying |= {_memory(one): one for one in instances_in(written, Tensor)}
        if stack:
            # torch.distributions reads its arguments only to raise an error.
            only_checks = any(Path(one.filename).is_relative_to(_TORCH / "distributions") for one in stack)
            self._values[_users_line(stack), name].append(_VARIES if varies and not only_checks else result)
        return result


def branch_refusal(stack: traceback.StackSummary) -> InputError:
    return InputError(
        f"Nothing was written: {_users_line(stack)} takes a value that depends on the input out of a tensor, "
        "as `if` and `.item()` do, and the file would hold one outcome for all inputs. Use torch.where, and "
        "put a check that only raises under `if not torch.compiler.is_exporting():`. The run needs no new "
        "training."
    )


def _users_line(stack: traceback.StackSummary) -> str:
    """The innermost `file:line` outside torch and this module."""
    outside = [one for one in stack if one.filename != __file__ and _TORCH not in Path(one.filename).parents]
    return f"{outside[-1].filename}:{outside[-1].lineno}"


def _memory(tensor: Tensor) -> int:
    """Its address, or for an empty or sparse tensor its id."""
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)
