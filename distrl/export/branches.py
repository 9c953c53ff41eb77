"""Finds code that reads its input's values into Python, where a trace keeps only the one that it met."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_ARGUMENT_CHECKS = f"{_TORCH}distributions{os.sep}"  # these only raise

_READS_VALUES = frozenset(
    {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__", "__array__"}
    | {"__dlpack__", "item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)
_READS_LENGTH = frozenset({"__len__", "__iter__", "unbind"})
_SELECTS = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"})
# Of their first argument. In a trace, a size is a tensor too.
_USES_ONLY_THE_SHAPE = frozenset(
    {"__len__", "shape", "size", "numel"}
    | {"new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like"}
)


@contextlib.contextmanager
def watched(module: nn.Module) -> Iterator[list[str]]:
    """Fills the list with each `file:line` that does so while `module` runs."""
    reads = _Reads()
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as running:

        def start(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            reads.varying |= {_memory(one): one for one in inputs}
            running.enter_context(reads)

        stack.enter_context(module.register_forward_pre_hook(start))
        stack.enter_context(module.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield reads.places


class _Reads(TorchFunctionMode):
    """Follows the inputs through each torch call. Sizes, weights and buffers may be read freely."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        # Both hold their tensors, so that no address is used twice.
        self.varying: dict[int, Tensor] = {}  # by memory, which views share: the values depend on the inputs
        self._selected: dict[int, Tensor] = {}  # by id: so does the shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # a property has a getter
        given, result = list(_tensors((args, kwargs))), func(*args, **kwargs or {})
        is_selected = any(id(one) in self._selected for one in given)
        read = given[1:] if name in _USES_ONLY_THE_SHAPE and not is_selected else given
        if not any(_memory(one) in self.varying for one in read):
            return result
        if name in _READS_VALUES or (is_selected and name in _READS_LENGTH):
            self._note_place()
        results = list(_tensors(args[0] if name == "__setitem__" else result))
        self.varying |= {_memory(one): one for one in results}
        if is_selected or _selects(name, args, given):
            self._selected |= {id(one): one for one in results if all(one is not old for old in given)}
        return result

    def _note_place(self) -> None:
        frames = [one for one in traceback.extract_stack() if one.filename != __file__]
        if not any(one.filename.startswith(_ARGUMENT_CHECKS) for one in frames):
            frame = next(one for one in reversed(frames) if not one.filename.startswith(_TORCH))
            self.places.append(f"{frame.filename}:{frame.lineno}")


def _selects(name: str, args: Any, given: list[Tensor]) -> bool:
    if name == "__getitem__":
        return any(one.dtype == torch.bool for one in given[1:])
    return len(args) == len(given) == 1 if name == "where" else name in _SELECTS


def _memory(tensor: Tensor) -> int:
    """An empty tensor has none."""
    return (tensor.layout == torch.strided and tensor.untyped_storage().data_ptr()) or id(tensor)


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple | dict):
        for one in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(one)
