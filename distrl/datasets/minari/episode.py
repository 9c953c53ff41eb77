"""One stored episode as arrays with a row for each step."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from distrl.core.errors import InputError
from distrl.core.spaces import Actions, DiscreteActions, NestedActions, Spaces
from distrl.core.specs import MASK, Array, Arrays
from distrl.datasets.minari.storage import Fetch, Keys, decode_images

INFOS = ("action_prob", MASK)
_JPEG = b"\xff\xd8\xff"


class EpisodeReader:
    """`infos` maps each of INFOS that is wanted to its key, in which `/` leads into a nested dict."""

    def __init__(self, spaces: Spaces, infos: Mapping[str, str]) -> None:
        self._parts = {
            name: (("observations", *p.path), p.column) for name, p in spaces.named_parts().items()
        }
        self._actions = list(_leaves(spaces.action, ("actions",)))
        self._infos = {field: ("infos", *key.split("/")) for field, key in infos.items()}
        observed = sum(column.spec.nbytes for _, column in self._parts.values())
        self.step_bytes = observed + 8 * (2 + sum(math.prod(shape) for _, shape in self._actions))
        self.has_met_jpeg = False

    def read(self, fetch: Fetch) -> Arrays:
        reward = _required(fetch, ("rewards",))
        steps = len(reward)
        if not steps:
            raise InputError("it has no steps. Remove it.")
        arrays = {"reward": _shaped(reward, ("rewards",), steps, ()).astype(np.float64)}
        for field, key in (("terminated", "terminations"), ("truncated", "truncations")):
            arrays[field] = self._leaf(fetch, (key,), steps, ()).astype(bool)
        for name, (keys, column) in self._parts.items():
            values = self._leaf(fetch, keys, steps + 1, column.shape)[:-1]
            arrays[name] = values.astype(values.dtype if column.dtype == "float32" else column.dtype)
        leaves = [self._leaf(fetch, keys, steps, shape).reshape(steps, -1) for keys, shape in self._actions]
        arrays["action"] = np.concatenate(leaves, 1, dtype=np.float64)
        for field, keys in self._infos.items():
            if (info := fetch(keys)) is not None:
                # The first row is from reset. A step returns its own probability, and the next step's mask.
                if info.shape[:1] == (steps + 1,):
                    info = info[:-1] if field == MASK else info[1:]
                shape = (math.prod(info.shape[1:]),) if field == MASK else ()
                arrays[field] = _shaped(info, keys, steps, shape)
        return arrays

    def _leaf(self, fetch: Fetch, keys: Keys, rows: int, shape: tuple[int, ...]) -> Array:
        array = _required(fetch, keys)
        is_bytes = array.dtype == object or (array.dtype == np.uint8 and array.ndim == 2)
        is_packed = len(shape) > 1 and is_bytes and array.shape[1:] != (math.prod(shape),)
        if is_packed and len(array) == rows and bytes(array[0][:3]) == _JPEG:
            array, self.has_met_jpeg = decode_images(array, shape), True
        return _shaped(array, keys, rows, shape)


def _leaves(actions: Actions, keys: Keys) -> Iterator[tuple[Keys, tuple[int, ...]]]:
    if isinstance(actions, NestedActions):
        for key, part in zip(actions.keys or range(len(actions.parts)), actions.parts, strict=True):
            yield from _leaves(part, (*keys, key))
    else:
        yield keys, () if isinstance(actions, DiscreteActions) else actions.shape


def _required(fetch: Fetch, keys: Keys) -> Array:
    array = fetch(keys)
    if array is None:
        raise InputError(f"it has no {'/'.join(map(str, keys))}. Save the dataset again.")
    return array


def _shaped(array: Array, keys: Keys, rows: int, shape: tuple[int, ...]) -> Array:
    if array.shape[:1] != (rows,) or array.size != rows * math.prod(shape) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{'/'.join(map(str, keys))} is {array.dtype}{list(array.shape)}, but should be numbers shaped "
            f"{[rows, *shape]}. Correct it, or remove the episode."
        )
    return array.reshape(rows, *shape)
