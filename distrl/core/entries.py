"""The entries of a config's lists of connectors and wrappers: `name`, or `{name: {argument: value}}`."""

from collections.abc import Mapping
from typing import Any

Entry = str | Mapping[str, Any]


def split(entry: Any, example: str = "{resize: {size: 84}}") -> tuple[str, dict[str, Any]]:
    """Returns an entry's name and arguments."""
    if isinstance(entry, str):
        return entry, {}
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        if isinstance(arguments, Mapping | None):
            return str(name), dict(arguments or {})
    raise ValueError(f"should be a name, or a name with arguments indented below it, such as {example}")


def joined(name: str, arguments: Mapping[str, Any]) -> Entry:
    return {name: arguments} if arguments else name


def is_garbled(name: str, arguments: Mapping[str, Any]) -> bool:
    """Whether YAML has read a list without brackets as one name, or `key:value` as one key."""
    return "," in name or any(":" in str(key) and value is None for key, value in arguments.items())
