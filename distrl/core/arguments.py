"""Encodes arguments for the user's code as JSON, keeping their Python types. Nothing is pickled.

A type that JSON lacks becomes a mapping whose only key is a tag: `(3, 3)` is `{"__tuple__": [3, 3]}`.
"""

import math
import pathlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

MAX_ARGUMENT_BYTES = 3 << 20  # packed; the config must fit the header of a message
_MAX_DEPTH = 24
_MAX_ARRAY_BYTES = 64 << 20
_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|<U\d{1,6}")


class UnsupportedValue(ValueError):
    """A value cannot be stored in a config. The message is a clause that can follow "but"."""


@dataclass(frozen=True, repr=False)
class YamlScalar:
    """A number or boolean from YAML with its original text, in case the user's function takes text."""

    value: bool | int | float
    text: str

    def __repr__(self) -> str:
        """A grid's directory names use this, so `1.1` and `1.10` must differ."""
        return repr(self.value) if self.text.lower() == repr(self.value).lower() else self.text


def is_tagged(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in _DECODERS


def encoded(value: Any, depth: int = 0) -> Any:
    """Convert to JSON's types, with tags. A value that is already encoded stays as it is."""
    if depth > _MAX_DEPTH:
        raise UnsupportedValue(f"should have at most {_MAX_DEPTH} levels")

    def each(values: Any) -> list[Any]:
        return [encoded(one, depth + 1) for one in values]

    value = value.value if isinstance(value, YamlScalar) else value
    kind = type(value)  # a subclass would arrive as its base
    if value is None or kind in (bool, str):
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**64 else {"__int__": str(value)}
    if kind is float:
        return value if math.isfinite(value) else {"__float__": str(value)}
    if kind is list:
        return each(value)
    if kind is dict and all(type(key) is str for key in value):
        return dict(zip(value, each(value.values()), strict=True))
    if kind is dict:
        return {"__dict__": [each(pair) for pair in value.items()]}
    if kind is tuple:
        return {"__tuple__": each(value)}
    if kind in (set, frozenset):
        return {f"__{kind.__name__}__": sorted(each(value), key=repr)}
    if kind is range:
        return {"__range__": each((value.start, value.stop, value.step))}
    if kind is bytes:
        return {"__bytes__": value.hex()}
    if kind is type(pathlib.Path()):
        return {"__path__": str(value)}
    if kind is np.ndarray and _DTYPES.fullmatch(dtype := str(value.dtype)):
        values = each(value.ravel().tolist())
        return {"__array__": {"dtype": dtype, "shape": list(value.shape), "values": values}}
    if isinstance(value, np.generic) and _DTYPES.fullmatch(dtype := str(value.dtype)):
        return {"__scalar__": {"dtype": dtype, "value": encoded(value.item())}}
    what = f"an array of {value.dtype}" if kind is np.ndarray else f"a value of the type {kind.__name__}"
    raise UnsupportedValue(
        f"a config cannot hold {what}. It holds numbers, text, bytes, None, paths, ranges and NumPy arrays, "
        "alone or in lists, tuples, sets and dicts. Create anything else in your own code"
    )


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    if not is_tagged(value):
        return {key: decoded(one) for key, one in value.items()}
    ((tag, content),) = value.items()
    try:
        return _DECODERS[tag](decoded(content))
    except (TypeError, ValueError, OverflowError) as error:
        raise UnsupportedValue(f"its {tag} is malformed: {error}") from None


def exact_copy(value: Any) -> Any:
    """Return the value, whether encoded or not, as another process would receive it."""
    return decoded(encoded(value))


def within_limit(arguments: dict[str, Any]) -> dict[str, Any]:
    if (size := len(msgpack.packb(encoded(arguments)))) > MAX_ARGUMENT_BYTES:
        raise UnsupportedValue(
            f"takes {size / 2**20:.1f} MiB, and the limit is {MAX_ARGUMENT_BYTES >> 20} MiB. Save the data "
            "in a file, and pass its path"
        )
    return arguments


def as_plain_json(value: Any) -> Any:
    """Convert to the nearest of JSON's types, without tags: a tuple or an array becomes a list."""
    if isinstance(value, Mapping):
        return {str(key): as_plain_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain_json, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, pathlib.PurePath) else value


def _array(values: Any, dtype: str = "float64", shape: Any = None) -> Any:
    if not _DTYPES.fullmatch(dtype):
        raise ValueError(f"{dtype!r} is not a dtype of numbers or text")
    if np.array(values, object).size * np.dtype(dtype).itemsize > _MAX_ARRAY_BYTES:
        raise ValueError(f"the array is larger than {_MAX_ARRAY_BYTES >> 20} MiB")
    array = np.array(values, dtype)
    return array if shape is None else array.reshape(shape)


def _scalar(value: Any, dtype: str) -> Any:
    return _array(value, dtype, ())[()]


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "__int__": int,
    "__float__": float,
    "__dict__": dict,
    "__tuple__": tuple,
    "__set__": set,
    "__frozenset__": frozenset,
    "__range__": lambda ends: range(*ends),
    "__bytes__": bytes.fromhex,
    "__path__": pathlib.Path,
    "__array__": lambda fields: _array(**fields),
    "__scalar__": lambda fields: _scalar(**fields),
}
