"""A function of tensors, backward pass included, written down as a list of ATen operations.

`make_fx` does the same, but imports Dynamo, which takes longer than a whole short run trains. A program
is also plain JSON, so it is its own cache key and can be handed to the process that compiles it.
"""

import json
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

import distrl.compute.summation  # noqa: F401 (defines an operation that a program may name)

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default, torch.ops.aten.lift_fresh.default)

Operation = tuple[str, list[Any], dict[str, Any], list[int | None]]  # name, args, kwargs, results


class Unrecordable(Exception):
    """The function does something that a fixed list of operations cannot repeat."""


@dataclass(frozen=True)
class Program:
    """Each tensor has a numbered slot; an argument `{"slot": n}` refers to one."""

    inputs: list[tuple[int, list[int], list[int], str]]  # slot, shape, strides, dtype
    operations: list[Operation]
    output: int
    fusions: list[tuple[int, int, Operation]]  # each may stand for the operations from a start to a stop

    def fused(self, names: Container[str]) -> "Program":
        operations = list(self.operations)
        for start, stop, fusion in reversed(self.fusions):
            if fusion[0] in names:
                operations[start:stop] = [fusion]
        return replace(self, operations=operations, fusions=[])

    def run(self, tensors: Sequence[Tensor], rewrites: Mapping[str, Callable[..., Any]]) -> Tensor:
        """`rewrites` stand in for the operations of the same name."""
        slots = {slot: tensor for (slot, *_), tensor in zip(self.inputs, tensors, strict=True)}
        for name, args, kwargs, results in self.operations:
            operation = rewrites.get(name) or operation_named(name)
            named = {key: decode(value, slots) for key, value in kwargs.items()}
            values = _as_list(operation(*decode(args, slots), **named))
            slots.update(
                (slot, value) for slot, value in zip(results, values, strict=True) if slot is not None
            )
        return slots[self.output]

    def example_inputs(self) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype)).zero_()
            for _, shape, strides, dtype in self.inputs
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Program":
        return Program(**json.loads(text))


class Recorder(TorchDispatchMode):
    """Notes the operations of one real call. Tensors that the call finds elsewhere become further inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self._slots: dict[int, int] = {}
        self._alive: list[Tensor] = []  # so that no id() is used twice
        self._input_specs: list[tuple[int, list[int], list[int], str]] = []
        self._operations: list[Operation] = []
        self._fusions: list[tuple[int, int, Operation]] = []
        self._obstacle = ""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # true, the default, imports Dynamo

    def run(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        for tensor in tensors:
            self._add_input(tensor)
        with self:
            return function(*tensors)

    def program(self, output: Tensor) -> Program:
        if self._obstacle:
            raise Unrecordable(self._obstacle)
        return Program(self._input_specs, self._operations, self._encode(output)["slot"], self._fusions)

    def note_fusable(self, name: str, plain: Callable[[], list[Tensor]], arguments: Any) -> list[Tensor]:
        start, encoded = len(self._operations), self._encode(arguments)
        results = plain()
        slots: list[int | None] = [self._slots[id(result)] for result in results]
        self._fusions.append((start, len(self._operations), (name, encoded, {}, slots)))
        return results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        encoded = self._encode(args), {key: self._encode(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        if _depends_on_values(func, args):
            self._obstacle = f"{func} depends on the values in a tensor"
        if any(isinstance(one, list) for one in _as_list(result)):  # as cuDNN's recurrent backward pass does
            self._obstacle = f"{func} returns a list among its results"
        if func in _ALIASES:
            self._assign(result, encoded[0][0]["slot"])
        else:
            slots = [self._assign(value) if isinstance(value, Tensor) else None for value in _as_list(result)]
            self._operations.append((str(func), *encoded, slots))
        return result

    def _assign(self, tensor: Tensor, slot: int | None = None) -> int:
        self._slots[id(tensor)] = len(self._alive) if slot is None else slot
        self._alive.append(tensor)
        return self._slots[id(tensor)]

    def _add_input(self, tensor: Tensor) -> None:
        self.inputs.append(tensor)
        spec = self._assign(tensor), list(tensor.shape), list(tensor.stride()), _name(tensor.dtype)
        self._input_specs.append(spec)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self._slots:
                self._add_input(value)
            return {"slot": self._slots[id(value)]}
        if isinstance(value, list | tuple):
            return [self._encode(item) for item in value]
        if isinstance(value, _TORCH_CONSTANTS):
            return {"constant": _name(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if not isinstance(value, bool | int | float | str | None):
            self._obstacle = f"an operation takes a {type(value).__name__}"
        return value


def fusable(name: str, plain: Callable[[], list[Tensor]], *arguments: Any) -> list[Tensor]:
    """`plain()`. A program notes that the one operation `name(*arguments)` gives the same."""
    recorder = _get_current_dispatch_mode()
    return recorder.note_fusable(name, plain, arguments) if isinstance(recorder, Recorder) else plain()


def _depends_on_values(operation: Any, args: Any) -> bool:
    if operation is torch.ops.aten.index.Tensor:  # only a mask makes the result's shape vary
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def operation_named(name: str) -> Any:
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def decode(value: Any, slots: Mapping[Any, Any]) -> Any:
    match value:
        case {"slot": slot}:
            return slots[slot]
        case {"constant": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case list():
            return [decode(item, slots) for item in value]
    return value


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")
