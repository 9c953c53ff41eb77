"""Records a function of tensors, backward pass included, as a list of ATen operations."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from distrl.compute.torch_internals import intercepting, is_symbolic_zero, schema_of

Item = TypeVar("Item")

_CONSTANT = int | float | str | torch.dtype | torch.layout | torch.memory_format | torch.device | None
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.lift_fresh.default)

Operation = tuple[str, list[Any], dict[str, Any], list[int | None]]  # name, args, kwargs, results

_active_recorder: ContextVar["OpRecorder | None"] = ContextVar("active_recorder", default=None)


class Unrecordable(Exception):
    """The function does something that a fixed list of operations cannot repeat."""


class Layout(NamedTuple):
    """A tensor's position in memory. Views of one another have the same `storage`."""

    storage: int
    storage_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Program:
    """Each tensor has a numbered slot; an argument `{"slot": n}` refers to one."""

    inputs: list[int]
    operations: list[Operation]
    output: int
    fusions: list[tuple[int, int, Operation]]  # each may stand for the operations from a start to a stop
    layouts: dict[int, Layout]
    is_plain: bool  # all tensors are dense, real, on the CPU and of fixed size, so `layouts` describe them

    def fused(self, is_supported: Callable[[Operation], bool]) -> "Program":
        operations = list(self.operations)
        for start, stop, fusion in reversed(self.fusions):
            if is_supported(fusion):
                operations[start:stop] = [fusion]
        return replace(self, operations=operations, fusions=[])

    def changed_slots(self) -> Iterator[int]:
        """Those that an operation writes in place."""
        for name, args, kwargs, _ in self.operations:
            operation = operation_named(name)
            arguments = in_schema_order(operation, args, kwargs)
            for argument, given in zip(schema_of(operation).arguments, arguments, strict=True):
                if argument.alias_info and argument.alias_info.is_write:
                    yield from (one["slot"] for one in as_list(given) if one)


class OpRecorder:
    """Records one real call. Tensors that the call uses without being given them become further inputs."""

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        # Weak, so that recording a step takes no more memory than running it.
        self._slots = WeakIdKeyDictionary()
        self._storages: dict[StorageWeakRef, int] = {}  # their numbers
        self._new_slots = itertools.count()
        self._input_slots: list[int] = []
        self._layouts: dict[int, Layout] = {}
        self._is_plain = True
        self._operations: list[Operation] = []
        self._fusions: list[tuple[int, int, Operation]] = []
        self._problem = ""

    def run(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        for tensor in tensors:
            self._add_input(tensor)
        token = _active_recorder.set(self)
        try:
            with intercepting(self._record):
                return function(*tensors)
        finally:
            _active_recorder.reset(token)

    def program(self, output: Tensor) -> Program:
        if self._problem:
            raise Unrecordable(self._problem)
        slot = self._encode(output)["slot"]
        return Program(
            self._input_slots, self._operations, slot, self._fusions, self._layouts, self._is_plain
        )

    def record_fusable(self, name: str, plain: Callable[[], list[Tensor]], arguments: Any) -> list[Tensor]:
        start, encoded = len(self._operations), self._encode(arguments)
        results = plain()
        slots: list[int | None] = [self._slots[result] for result in results]
        self._fusions.append((start, len(self._operations), (name, encoded, {}, slots)))
        return results

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        encoded = self._encode(args), {key: self._encode(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        if func.__name__.startswith(("resize_", "set_")) or any(map(self._is_resized, kwargs.values())):
            self._is_plain = False
        if _depends_on_values(func, args):
            self._problem = f"{func} depends on the values in a tensor"
        if any(isinstance(one, list) for one in as_list(result)):  # as cuDNN's recurrent backward pass does
            self._problem = f"{func} returns a list among its results"
        if func in _ALIASES:
            self._assign(result, encoded[0][0]["slot"])
        else:
            slots = [self._assign(value) if isinstance(value, Tensor) else None for value in as_list(result)]
            self._operations.append((str(func), *encoded, slots))
        return result

    def _assign(self, tensor: Tensor, slot: int | None = None) -> int:
        if slot is None:
            slot = next(self._new_slots)
            self._record_layout(slot, tensor)
        self._slots[tensor] = slot
        return slot

    def _record_layout(self, slot: int, tensor: Tensor) -> None:
        is_ordinary = (
            type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and tensor.is_cpu
        )
        if not is_ordinary or tensor.is_complex() or tensor.is_quantized or is_symbolic_zero(tensor):
            self._is_plain = False
            return
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        number = self._storages.setdefault(StorageWeakRef(storage), len(self._storages))
        shape, strides = tuple(tensor.shape), tensor.stride()
        self._layouts[slot] = Layout(number, storage.nbytes(), offset, shape, strides, tensor.dtype)

    def _is_resized(self, value: Any) -> bool:
        """As an `out` argument may be."""
        layout = self._layouts.get(self._slots[value]) if isinstance(value, Tensor) else None
        return layout is not None and layout.shape != value.shape

    def _add_input(self, tensor: Tensor) -> None:
        self.inputs.append(tensor)
        self._input_slots.append(self._assign(tensor))

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value not in self._slots:
                self._add_input(value)
            return {"slot": self._slots[value]}
        if isinstance(value, list | tuple):
            return [self._encode(item) for item in value]
        if not isinstance(value, _CONSTANT):
            self._problem = f"an operation takes a {type(value).__name__}"
        return value


def fusable(name: str, plain: Callable[[], list[Tensor]], *arguments: Any) -> list[Tensor]:
    """Returns `plain()`, and tells a recorder that the one operation `name(*arguments)` gives the same."""
    recorder = _active_recorder.get()
    return recorder.record_fusable(name, plain, arguments) if recorder else plain()


def _depends_on_values(operation: Any, args: Any) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # only a mask makes the result's shape vary
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def operation_named(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def in_schema_order(operation: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments, with the defaults of those that were left out."""
    rest = schema_of(operation).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def decode(value: Any, slots: Mapping[Any, Any]) -> Any:
    """An argument of a recorded operation, with each tensor replaced by what `slots` has for it."""
    if isinstance(value, list):
        return [decode(item, slots) for item in value]
    return slots[value["slot"]] if isinstance(value, dict) else value


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def instances_in(value: Any, kind: type[Item]) -> list[Item]:
    """In nested lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [one for item in value for one in instances_in(item, kind)]
    return [value] if isinstance(value, kind) else []
