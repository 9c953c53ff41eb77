"""An exported file's inputs and outputs."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from distrl.agent.spec import AgentSpec
from distrl.core.spaces import Actions, BoxActions, DiscreteActions, NestedActions
from distrl.core.specs import MASK

FORMAT_VERSION = 1

# The types that torch can write.
_FLOATS = ("float16", "float32", "float64")
_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Port:
    """One tensor. `shape` is without the batch, which is always the first axis."""

    role: Literal["observation", "action_mask", "reward", "info", "state", "action"]
    path: Path  # the keys that lead to it in the observation, the info or the action; for state, its name
    shape: tuple[int, ...]
    dtype: str


Ports = dict[str, Port]


@dataclass(frozen=True)
class Interface:
    observed: Ports
    actions: Ports
    state: tuple[Port, ...] = ()

    @property
    def inputs(self) -> Ports:
        return self.observed | {f"state/{port.path[0]}": port for port in self.state}

    @property
    def outputs(self) -> Ports:
        return self.actions | {f"next_state/{port.path[0]}": port for port in self.state}

    def description(self) -> dict[str, Any]:
        return {
            side: [{"name": name, **dataclasses.asdict(port)} for name, port in ports.items()]
            for side, ports in (("inputs", self.inputs), ("outputs", self.outputs))
        }


def observed_ports(parts: AgentSpec) -> Ports:
    """What comes from the environment. A reward is an input only if the policy has a view of it."""
    ports = {
        name: Port("observation", part.path, part.shape, part.column.dtype)
        for name, part in parts.spaces.named_parts(parts.reader.mask_source == "observation").items()
    }
    if parts.reader.masks:
        ports[MASK] = Port("action_mask", (), (parts.reader.masks.size,), "bool")
    viewed = {view.column for view in parts.views.bound.values() if view.acting}
    paid = {column: Port("info", (key,), (), "float32") for column, key in parts.signal_keys.items()}
    paid = {"reward": Port("reward", (), (), "float32")} | paid
    return ports | {column: port for column, port in paid.items() if column in viewed}


def action_ports(actions: Actions) -> Ports:
    """Named as an observation's columns are: `action`, or for a nested space `action/key/0` and the like."""
    ports: Ports = {}
    for port in _leaves(actions, ()):
        name = "/".join(map(str, ("action", *port.path)))
        while name in ports:  # a key may itself hold a slash
            name += "'"
        ports[name] = port
    return ports


def leaf_at(nested: Any, path: Path) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def _leaves(space: Actions, path: Path) -> Iterator[Port]:
    if isinstance(space, NestedActions):
        for key, part in zip(space.keys or range(len(space.parts)), space.parts, strict=True):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, DiscreteActions):
        yield Port("action", path, (), "int64")
    elif isinstance(space, BoxActions):
        yield Port("action", path, space.shape, space.dtype if space.dtype in _FLOATS else "float64")
    else:
        yield Port("action", path, space.shape, space.dtype if space.dtype in _INTEGERS else "int64")
