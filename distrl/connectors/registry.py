"""Lists the built-in connectors, and converts between connectors and a config's entries."""

import copy
import inspect
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from distrl.connectors.actions import Clip, Rebuild, Unsquash
from distrl.connectors.connector import Connector
from distrl.connectors.images import ChannelOrder, Grayscale, Resize
from distrl.connectors.normalize import Normalize
from distrl.connectors.rewards import ClipReward, RandomNetworkDistillation
from distrl.connectors.vectors import Flatten, Preprocess
from distrl.core.entries import Entry, is_garbled, joined, split
from distrl.core.errors import InputError, blame, suggest
from distrl.core.imports import find_class
from distrl.core.script_code import is_script_name, without_fingerprints
from distrl.core.signatures import require_matching_arguments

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


def build(entry: Entry) -> Connector:
    try:
        name, arguments = split(entry)
    except ValueError as error:
        raise InputError(f"The connector {entry!r} {error}.") from None
    if is_garbled(name, arguments):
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
    kind = BUILT_IN.get(name) or find_class(name, "connector", Connector, "distrl.connectors.Connector")
    takes = kind.__init__ if kind.__init__ is not object.__init__ else lambda self: None
    require_matching_arguments(takes, arguments, f"The arguments do not fit the connector '{name}'", 1)
    if name in BUILT_IN and arguments:
        return _build_checked(kind, name, arguments)
    with blame("connector", name):
        connector: Connector = kind(**copy.deepcopy(arguments))
    if is_script_name(name):
        connector._script_name = name
    return connector


def name_of(connector: Connector) -> str:
    """The name under which its state is stored, which an edit of its code does not change."""
    return without_fingerprints(_config_name(connector))


def _config_name(connector: Connector) -> str:
    kind = type(connector)
    return connector._script_name or _NAMES.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def entry_of(connector: Connector) -> Entry:
    return joined(_config_name(connector), given_arguments(connector))


def given_arguments(connector: Connector) -> dict[str, Any]:
    args, kwargs = copy.deepcopy(connector._constructor_arguments)
    names = list(inspect.signature(type(connector).__init__).parameters)[1:]
    return dict(zip(names, args, strict=False)) | kwargs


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
