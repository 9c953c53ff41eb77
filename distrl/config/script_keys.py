"""Names the classes and callables that Python code gives as wrappers, connectors, an encoder or a script.

One that other processes can import becomes its `module:name`. Any other is pickled for this process's own
children, and named after its fingerprint.
"""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from distrl.connectors.connector import Connector
from distrl.connectors.registry import BUILT_IN, given_arguments
from distrl.core.arguments import UnsupportedValue, encoded
from distrl.core.consent import give_consent, texts_in
from distrl.core.entries import joined, split
from distrl.core.errors import InputError
from distrl.core.script_code import (
    PickledCode,
    find_script_code,
    importable_name,
    is_script_name,
    keep_for_children,
)
from distrl.envs.script_envs import EnvRecipe

if TYPE_CHECKING:
    from distrl.config.schema import Config

_CONNECTOR_KEYS = ("connectors", "action_connectors")


def with_named_code(keys: dict[str, Any]) -> dict[str, Any]:
    """Replaces each class or callable by a name. What is malformed is left for `validate` to explain."""
    keys = dict(keys)
    for key in keys.keys() & {"wrappers", *_CONNECTOR_KEYS}:
        name_entry, listed = _wrapper if key == "wrappers" else _connector, keys[key]
        keys[key] = [*map(name_entry, listed)] if isinstance(listed, list) else name_entry(listed)
    if isinstance(network := keys.get("network"), dict) and callable(network.get("encoder")):
        kind, arguments = _call_of(network["encoder"])
        keys["network"] = network | {"encoder": _name(_require_class(kind, "encoder"), "encoder")}
        if arguments and isinstance(own := network.get("encoder_args") or {}, dict):
            keys["network"]["encoder_args"] = arguments | own
    if callable(keys.get("script")):
        keys["script"] = _name(keys["script"], "script")
    if isinstance(policies := keys.get("policies"), dict):
        keys["policies"] = {
            name: with_named_code(one) if isinstance(one, dict) else one for name, one in policies.items()
        }
    return keys


def script_code(config: "Config") -> list[PickledCode]:
    """All the code of a script that a config names, for a child process."""
    names = [("connector", split(one)[0]) for one in (*config.connectors, *config.action_connectors)]
    found = (find_script_code(name, kind) for kind, name in [*names, ("encoder", config.network.encoder)])
    own = filter(is_script_name, texts_in([one.model_dump() for one in config.policies.values()]))
    of_policies = (find_script_code(name, "code") for name in sorted(own))
    return [*EnvRecipe.of(config).code, *filter(None, (*found, *of_policies))]


def _wrapper(entry: Any) -> Any:
    wrap, arguments = _call_of(entry)
    if not isinstance(wrap, type) and hasattr(wrap, "step") and hasattr(wrap, "reset"):
        raise InputError(
            f"wrappers has an instance of {type(wrap).__name__}, but each actor wraps environments of its "
            "own. Pass the class, or a function that takes an environment and returns it wrapped."
        )
    if not callable(wrap):
        return entry
    try:
        arguments = encoded(arguments)
    except UnsupportedValue:  # such as a function, which then travels with the wrapper
        wrap, arguments = functools.partial(wrap, **arguments), {}
    return joined(_name(wrap, "wrapper"), arguments)


def _connector(entry: Any) -> Any:
    kind, arguments = (
        (type(entry), given_arguments(entry)) if isinstance(entry, Connector) else _call_of(entry)
    )
    if not callable(kind):
        return entry
    built_in = next((name for name, one in BUILT_IN.items() if one is kind), None)
    plain = {key: list(one) if isinstance(one, tuple) else one for key, one in arguments.items()}
    return joined(built_in or _name(_require_class(kind, "connector"), "connector"), plain)


def _call_of(entry: Any) -> tuple[Any, dict[str, Any]]:
    """Takes `{callable: arguments}` and a partial apart."""
    arguments: dict[str, Any] = {}
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((head, given),) = entry.items()
        if callable(head) and isinstance(given, Mapping | None):
            entry, arguments = head, dict(given or {})
    if type(entry) is functools.partial and not entry.args:
        return entry.func, entry.keywords | arguments
    return entry, arguments


def _require_class(found: Any, kind: str) -> type:
    if not isinstance(found, type):
        name = getattr(found, "__name__", f"an instance of {type(found).__name__}")
        raise InputError(
            f"The {kind} is {name}, but should be a class, since each process builds its own. Pass the "
            "class, or functools.partial(Class, argument=value)."
        )
    return found


def _name(found: Any, kind: str) -> str:
    if name := importable_name(found):
        give_consent(name)
        return name
    return keep_for_children(found, kind)
