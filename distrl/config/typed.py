"""Arguments from a file or the command line, read as the kind of value that the user's function takes."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from distrl.core.arguments import Typed

_QUOTED = re.compile(r"""(?<=[\[ ])('[^']*'|"[^"]*")""")  # the choices of a Literal
_NO_KINDS = {"None", "NoneType", "Optional", "Union", "Literal", "Path", "PathLike"}


def fitted(arguments: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """`no` and `1.10` are text where `function` takes text, and `1e3` is a float where it takes floats."""
    parameters, result = _parameters(function), dict(arguments)
    for name, given in arguments.items():
        if isinstance(given, Typed) and name in parameters:
            if _wants_text(parameters[name], given):
                result[name] = given.text
            elif _wants_float(parameters[name], given):
                with contextlib.suppress(OverflowError):
                    result[name] = float(given.value)
    return result


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A class that takes any keyword is likely to pass it on to its base."""
    found: dict[str, inspect.Parameter] = {}
    with contextlib.suppress(ValueError):  # a function in C may have no signature
        for one in getattr(function, "__mro__", [function]):
            own = inspect.signature(one).parameters
            found = {**own, **found}
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in own.values()):
                break
    return found


def _wants_text(parameter: inspect.Parameter, given: Typed) -> bool:
    if kinds := _kinds(parameter):
        return kinds == {"str"}
    if not isinstance(parameter.default, str):
        return False
    # A default such as "auto" often stands for a number or a flag.
    if isinstance(given.value, bool):
        return given.text.lower() not in ("true", "false")
    return not any(map(str.isalpha, parameter.default))


def _wants_float(parameter: inspect.Parameter, given: Typed) -> bool:
    """`10` stays whole, as in Python."""
    kinds = _kinds(parameter) or {type(parameter.default).__name__}
    return type(given.value) is int and "e" in given.text.lower() and "float" in kinds and "int" not in kinds


def _kinds(parameter: inspect.Parameter) -> set[str]:
    """The types that its annotation names, if it has one. Annotations are not run."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return set()
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return set(re.findall(r"\w+\b(?!\.)", _QUOTED.sub("str", text))) - _NO_KINDS
