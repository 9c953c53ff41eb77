"""Arguments from a file or the command line, read as the kind of value that the user's function takes."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from distrl.core.arguments import Typed

_QUOTED = re.compile(r"""(?<=[\[ ])('[^']*'|"[^"]*")""")  # the choices of a Literal


def fitted(arguments: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """`no` and `1.10` are text where `function` takes text, and `1e3` is a float where it takes floats."""
    parameters, result = _parameters(function), dict(arguments)
    for name, given in arguments.items():
        if isinstance(given, Typed) and name in parameters:
            kinds = _kinds(parameters[name])
            if kinds == {"str"}:
                result[name] = given.text
            elif "float" in kinds and "int" not in kinds and type(given.value) is int:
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


def _kinds(parameter: inspect.Parameter) -> set[str]:
    """The plain types that its annotation names, or else that of its default. Annotations are not run."""
    annotation = parameter.annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = re.findall(r"\b(?:str|float|int|bool|True|False|\d+)\b", _QUOTED.sub("str", text))
    named = {word if word in ("str", "float") else "int" for word in words}
    return named or {kind.__name__ for kind in (str, float) if isinstance(parameter.default, kind)}
