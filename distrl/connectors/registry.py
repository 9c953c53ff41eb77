"""Lists the built-in connectors, and converts between connectors and a config's entries.

An entry is `name`, or `{name: {argument: value}}`.
"""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from distrl.connectors.actions import Clip, Rebuild, Unsquash
from distrl.connectors.connector import Connector
from distrl.connectors.images import ChannelOrder, Grayscale, Resize
from distrl.connectors.normalize import Normalize
from distrl.connectors.rewards import ClipReward, RandomNetworkDistillation
from distrl.connectors.vectors import Flatten, Preprocess
from distrl.core.errors import InputError, blame, suggest
from distrl.core.imports import import_class
from distrl.core.signatures import require_matching_arguments

Entry = str | Mapping[str, Any]

BUILT_IN: dict[str, type[Connector]] = {
    "channel_order": ChannelOrder,
    "grayscale": Grayscale,
    "resize": Resize,
    "flatten": Flatten,
    "preprocess": Preprocess,
    "normalize": Normalize,
    "clip_reward": ClipReward,
    "rnd": RandomNetworkDistillation,
    "unsquash": Unsquash,
    "clip": Clip,
    "rebuild": Rebuild,
}
_NAMES = {kind: name for name, kind in BUILT_IN.items()}


def split(entry: Any) -> tuple[str, dict[str, Any]]:
    """Returns an entry's name and arguments."""
    if isinstance(entry, str):
        return entry, {}
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(arguments, Mapping | None):
            return str(name), dict(arguments or {})
    raise ValueError(
        "should be a name, or a name with arguments indented below it, such as {resize: {size: 84}}"
    )


def build(entry: Entry) -> Connector:
    try:
        name, arguments = split(entry)
    except ValueError as error:
        raise InputError(f"The connector {entry!r} {error}.") from None
    if "," in name or any(":" in str(key) and value is None for key, value in arguments.items()):
        raise InputError(
            f"The connector {entry!r} cannot be read. Write a list in brackets, with a space after "
            "each colon before a value: [grayscale, {resize: {size: 84}}]."
        )
    if name in BUILT_IN and isinstance(arguments.get("keys"), str):
        arguments["keys"] = [arguments["keys"]]
    if name not in BUILT_IN and ":" not in name:
        raise InputError(
            f"There is no connector '{name}'.{suggest(name, BUILT_IN)} Built in: {', '.join(BUILT_IN)}. "
            "Name your own as module:Class."
        )
    kind = BUILT_IN.get(name) or import_class(name, "connector", Connector, "distrl.connectors.Connector")
    takes = kind.__init__ if kind.__init__ is not object.__init__ else lambda self: None
    require_matching_arguments(takes, arguments, f"The arguments do not fit the connector '{name}'", 1)
    if name in BUILT_IN and arguments:
        return _build_checked(kind, name, arguments)
    with blame("connector", name):
        return kind(**copy.deepcopy(arguments))


def name_of(connector: Connector) -> str:
    kind = type(connector)
    return _NAMES.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def entry_of(connector: Connector) -> Entry:
    args, kwargs = copy.deepcopy(connector._constructor_arguments)
    names = list(inspect.signature(type(connector).__init__).parameters)[1:]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    return {name_of(connector): arguments} if arguments else name_of(connector)


def _build_checked(kind: type[Connector], name: str, arguments: dict[str, Any]) -> Connector:
    connector = kind.__new__(kind, **arguments)
    try:
        validate_call(config=ConfigDict(allow_inf_nan=False))(kind.__init__)(connector, **arguments)
    except ValidationError as error:
        problem = error.errors()[0]
        key, expected = problem["loc"][0], problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(
            f"The connector '{name}': {key} is {arguments[str(key)]!r}, but {expected}."
        ) from None
    return connector
