"""Runs the connectors' forms for tensors, and checks those of the user against their NumPy forms."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from distrl.connectors.stage import Stage, UserStage
from distrl.connectors.tensor_state import EpisodeState
from distrl.core.arrays import constant, perturbed
from distrl.core.errors import InputError, blame
from distrl.core.interfaces import Tensors
from distrl.core.specs import Array, Arrays, Columns

Method = Literal["observation", "action"]

_TOLERANCE = 1e-3  # of how much a value varies over the rows
_ROUNDING = 1e-6  # of its size
_CARRIES = {"observation": "connectors", "action": "action_connectors"}


def lacking_tensor_form(stages: Sequence[Stage], method: Method) -> list[str]:
    return [stage.name for stage in stages if stage.does(method) and not _is_exportable(stage, method)]


class TensorStages:
    def __init__(self, stages: Sequence[Stage], method: Method) -> None:
        """`stages` are a pipeline's, from its first on."""
        self._method, self.is_checking = method, True
        self._stages = {index: stage for index, stage in enumerate(stages) if stage.does(method)}
        self._floors: dict[tuple[Stage, str], Array] = {}
        self.users = [stage.name for stage in self._stages.values() if isinstance(stage, UserStage)]
        if lacking := lacking_tensor_form(stages, method):
            raise InputError(
                f"The connector {' and '.join(map(repr, lacking))} cannot be exported. Add the method "
                f"export_{method}, which does on torch tensors what {method} does on arrays; if that works "
                f"on both, write `export_{method} = {method}` in the class. The run needs no new training."
            )

    def __call__(self, batch: Any, state: EpisodeState) -> Any:
        for index, stage in self._stages.items():
            prefix = f"{_CARRIES[self._method]}/{index}"
            previous = {
                name: state.previous(f"{prefix}/{name}", _as_row(first, state.device))
                for name, first in stage.connector.initial_carry().items()
            }
            carry = _mapped(torch.clone, previous)
            # A user's connector may make tensors without naming a device.
            with (
                blame("connector", stage.name),
                nullcontext() if state.device.type == "cpu" else state.device,
            ):
                batch = self._through(stage, batch, carry)
                for name, old in previous.items():
                    state.store(f"{prefix}/{name}", torch.as_tensor(carry[name]).to(old.dtype).expand_as(old))
        return batch

    def _through(self, stage: Stage, batch: Any, carry: Tensors) -> Any:
        method = getattr(stage.connector, f"export_{self._method}")
        if not isinstance(stage, UserStage):
            return method(batch, carry)
        before, result = _mapped(torch.clone, carry), method(_mapped(torch.clone, batch), carry)
        if self._method == "observation":
            result = _conformed(result, stage.columns)
        else:
            result = _conformed_actions(result, batch)
        if self.is_checking and not torch.compiler.is_exporting():
            self._require_same(stage, _by_name(_arrays(result)), batch, before)
        return result

    def _require_same(self, stage: Stage, exported: Arrays, batch: Any, carry: Tensors) -> None:
        """Compares the two forms directly: a later clip, or the choice of action, could hide a difference."""
        method, perturb = self._method, partial(perturbed, rng=np.random.default_rng(0))
        compute = getattr(stage.connector, method)
        plain = _by_name(compute(_arrays(batch), _arrays(carry)))
        noisy = _by_name(compute(*(_mapped(perturb, _arrays(one)) for one in (batch, carry))))
        for name, found in exported.items():
            expected = np.asarray(plain[name], float)
            is_number = np.abs(expected) < np.finfo(np.float32).max
            expected, found = np.where(is_number, expected, 0), np.where(is_number, found, False)
            size, sensitivity = np.abs(expected).max(0), np.abs(noisy[name] - expected)
            # Sums of numbers near 1, as in the first samples, round so much however small their result is.
            floor = self._floors.setdefault((stage, name), np.minimum(size, 1))
            allowed = _TOLERANCE * np.ptp(expected, 0) + _ROUNDING * np.maximum(size, floor)
            allowed = allowed + 8 * np.where(is_number, np.nan_to_num(sensitivity), 0).max(0)
            if not (np.abs(found - expected) <= allowed + (found.dtype == np.uint8)).all():
                largest = max(float(np.abs(one).max(initial=0)) for one in _by_name(_arrays(batch)).values())
                raise InputError(
                    f"The connector '{stage.name}': export_{method}() and {method}() give different values "
                    f"of '{name}' for the same input, with numbers up to {largest:.1g}. Make them compute "
                    "the same."
                )


def _by_name(batch: Any) -> Arrays:
    return dict(batch) if isinstance(batch, Mapping) else {"action": batch}


def _mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """A batch of observations is a dict of arrays or tensors, and a batch of actions is a single one."""
    if isinstance(batch, Mapping):
        return {name: function(one) for name, one in batch.items()}
    return function(batch)


def _arrays(batch: Any) -> Any:
    return _mapped(lambda tensor: tensor.cpu().numpy().copy(), batch)


def _is_exportable(stage: Stage, method: Method) -> bool:
    """An exported form that a class inherits does not stand for a method that it overrides."""
    kinds = (vars(kind) for kind in type(stage.connector).__mro__)
    return f"export_{method}" in next(own for own in kinds if method in own or f"export_{method}" in own)


def _as_row(value: Any, device: torch.device) -> Tensor:
    """In a type that every runtime knows."""
    array = np.array(value)[None]
    if array.dtype.name not in ("bool", "uint8"):
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
    return constant(array, torch.empty(0, dtype=getattr(torch, array.dtype.name), device=device))


def _conformed_actions(result: Any, given: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != given.shape:
        raise ValueError(f"export_action() should return a tensor of the shape {list(given.shape)}")
    return result.to(given.dtype)


def _conformed(result: Any, columns: Columns) -> Tensors:
    if not isinstance(result, Mapping) or result.keys() != columns.keys():
        raise ValueError(f"export_observation() should return a dict of {list(columns)}")
    for name, column in columns.items():
        if not isinstance(result[name], Tensor) or result[name].shape[1:] != column.shape:
            raise ValueError(f"export_observation() should return '{name}' as a tensor with rows of {column}")
    return {name: result[name].to(getattr(torch, column.dtype)) for name, column in columns.items()}
