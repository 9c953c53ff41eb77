"""Checks arguments from a config against the user's function, and reads them as the types it expects."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from distrl.core.arguments import YamlScalar
from distrl.core.errors import InputError

_QUOTED = re.compile(r"""(?<=[\[ ])('[^']*'|"[^"]*")""")  # the choices of a Literal
_IGNORED_NAMES = {"None", "NoneType", "Optional", "Union", "Literal", "Path", "PathLike"}


def match_types(arguments: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """Read `no` and `1.10` as text where `function` takes text, and `1e3` as a float where it takes one."""
    parameters, result = named_parameters(function), dict(arguments)
    for name, given in arguments.items():
        if isinstance(given, YamlScalar) and name in parameters:
            if _wants_text(parameters[name], given):
                result[name] = given.text
            elif _wants_float(parameters[name], given):
                result[name] = float(given.value)
    return result


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Include a base class's parameters if the class takes `**kwargs`, which it probably passes on."""
    found: dict[str, inspect.Parameter] = {}
    with contextlib.suppress(ValueError):  # a function in C may have no signature
        for one in getattr(function, "__mro__", [function]):
            own = inspect.signature(one).parameters
            found = {**own, **found}
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in own.values()):
                break
    return found


def _wants_text(parameter: inspect.Parameter, given: YamlScalar) -> bool:
    if types := _type_names(parameter):
        return types == {"str"}
    if not isinstance(parameter.default, str):
        return False
    # A default such as "auto" often stands for a number or a flag.
    if isinstance(given.value, bool):
        return given.text.lower() not in ("true", "false")
    return not any(map(str.isalpha, parameter.default))


def _wants_float(parameter: inspect.Parameter, given: YamlScalar) -> bool:
    """Only a number with an exponent becomes a float. `10` stays an integer, as in Python."""
    types = _type_names(parameter) or {type(parameter.default).__name__}
    return type(given.value) is int and "e" in given.text.lower() and "float" in types and "int" not in types


def _type_names(parameter: inspect.Parameter) -> set[str]:
    """The names of the types in a parameter's annotation. The annotation is not evaluated."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return set()
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return set(re.findall(r"\w+\b(?!\.)", _QUOTED.sub("str", text))) - _IGNORED_NAMES


def require_matching_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], problem: str, positional: int = 0
) -> None:
    """Refuse arguments that do not match the signature, so they are not reported as a bug in the function."""
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * positional, **arguments)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[positional:]) or "no arguments"
        raise InputError(f"{problem}: {error}. It takes: {known}.") from None


def as_annotated(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert lists to tuples, and numbers in quotes to numbers, where `function` takes only those."""
    parameters, result = named_parameters(function), dict(arguments) | unquoted_numbers(function, arguments)
    for name, given in result.items():
        types = _type_names(parameters[name]) if name in parameters else set()
        if isinstance(given, list) and "tuple" in types and "list" not in types:
            result[name] = tuple(given)
        elif isinstance(given, str) and types & {"int", "float"} and "str" not in types:
            with contextlib.suppress(ValueError):
                result[name] = _number(given)
    return result


def _number(text: str) -> int | float:
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def unquoted_numbers(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, int | float]:
    """Convert the `arguments` that are numbers in quotes, where `function` has a numeric default or type."""
    numbers: dict[str, int | float] = {}
    with contextlib.suppress(ValueError):  # a function in C may have no signature
        for name, parameter in inspect.signature(function).parameters.items():
            is_number = type(parameter.default) in (int, float) or parameter.annotation in (int, float)
            if is_number and isinstance(text := arguments.get(name), str):
                with contextlib.suppress(ValueError):
                    numbers[name] = _number(text)
    return numbers
