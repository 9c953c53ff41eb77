"""An exported file's inputs and outputs, and random samples of the inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.core.spaces import (
    Actions,
    BoxActions,
    DiscreteActions,
    LeafActions,
    Spaces,
    action_leaves_with_paths,
)
from distrl.core.specs import MASK, Array, Arrays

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
    reward_ports = {column: Port("info", (key,), (), "float32") for column, key in parts.signal_keys.items()}
    reward_ports = {"reward": Port("reward", (), (), "float32")} | reward_ports
    return ports | {column: port for column, port in reward_ports.items() if column in viewed}


def action_ports(actions: Actions) -> Ports:
    """Named as an observation's columns are: `action`, or for a nested space `action/key/0` and the like."""
    ports: Ports = {}
    for path, leaf in action_leaves_with_paths(actions):
        port = _action_port(path, leaf)
        name = "/".join(map(str, ("action", *path)))
        while name in ports:  # a key may itself hold a slash
            name += "'"
        ports[name] = port
    return ports


def leaf_at(nested: Any, path: Path) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def _action_port(path: Path, space: LeafActions) -> Port:
    if isinstance(space, DiscreteActions):
        return Port("action", path, (), "int64")
    if isinstance(space, BoxActions):
        return Port("action", path, space.shape, space.dtype if space.dtype in _FLOATS else "float64")
    return Port("action", path, space.shape, space.dtype if space.dtype in _INTEGERS else "int64")


def sample_inputs(observed: Ports, spaces: Spaces, rows: int, seed: int = 0, signed: bool = False) -> Arrays:
    """A checkpoint has no bounds but those of images, so other numbers are at most 1 in size."""
    rng = np.random.default_rng(seed)
    drawn = {port: _draw(port, spaces, rows, signed, rng) for port in observed.values()}
    return {name: drawn[port].astype(port.dtype) for name, port in observed.items()}


def rescaled(drawn: Arrays, observed: Ports, scale: Any, centre: Any = 0.0) -> Arrays:
    """Scales and shifts those of the `drawn` inputs that are float32 ports in `observed`."""
    floats = [name for name, port in observed.items() if port.dtype == "float32"]
    return drawn | {name: (centre + scale * drawn[name]).astype(np.float32) for name in floats}


def _draw(port: Port, spaces: Spaces, rows: int, signed: bool, rng: np.random.Generator) -> Array:
    shape, peak = (rows, *port.shape), 1.0
    if port.role == "action_mask":
        odds = [rng.random((rows, size)) for size in spaces.layout.branches]
        return np.hstack([(one > 0.5) | (one == one.max(1, keepdims=True)) for one in odds])  # one is legal
    if port.role == "observation":
        part = next(part for part in spaces.observation if part.path == port.path)
        if part.choices:
            chosen: Array = rng.integers(part.choices, size=(rows, len(part.choices))) + part.starts
            return chosen.reshape(shape)
        if part.is_bytes:
            return rng.integers(int(part.peak or 255) + 1, size=shape)
        peak = part.peak or peak
    return rng.uniform(-peak if signed else 0, peak, shape)
