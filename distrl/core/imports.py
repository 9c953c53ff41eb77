"""Code that may be missing: the user's own, named in a config as `module:name`, and the extras."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from distrl.core.errors import InputError, suggest
from distrl.core.faults import blame

# What a missing optional package is installed as.
_EXTRAS = {
    "ale_py": "ale-py",
    "envpool": "envpool",
    "mpe2": "mpe2",
    "pettingzoo": "pettingzoo",
    "pyspiel": "open_spiel numba",
}


def require_extra(user: str, extra: str, modules: Sequence[str], packages: str = "") -> None:
    """Imports nothing. `packages` are what pip installs, if those have other names than the modules."""
    if not all(map(importlib.util.find_spec, modules)):
        raise InputError(
            f"{user} needs the {extra} extra. Run `pip install {packages or ' '.join(modules)}`."
        )


@contextlib.contextmanager
def working_directory_first() -> Iterator[None]:
    """For the user's import alone, so that their files cannot shadow our own later ones."""
    here = os.getcwd()
    sys.path.insert(0, here)
    try:
        yield
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)


def import_module(module_name: str, kind: str, name: str) -> ModuleType:
    """`kind` and `name` say, in errors, what the module is needed for."""
    if module_name == "__main__" or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(
            f"{kind} '{name}': actors cannot import '{module_name}'. Put the code in a module, such as "
            f"my_{kind}.py in the working directory, and name it as my_{kind}:{name.rpartition(':')[2]}."
        )
    try:
        with working_directory_first():
            return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        if package := _EXTRAS.get(str(error.name)):
            raise InputError(f"{kind} '{name}' needs a package. Run `pip install {package}`.") from None
        raise InputError(
            f"{kind} '{name}': there is no module '{module_name}' in {os.getcwd()} or among the installed "
            "packages. Run from the directory that holds it, or install it."
        ) from None


def find_callable(module: ModuleType | None, name: str) -> Callable[..., Any] | None:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if module and callable(found) else None


def import_class(name: str, kind: str, base: type, base_name: str) -> Any:
    module_name, _, class_name = name.rpartition(":")
    with blame(kind, name):
        module = import_module(module_name, kind, name)
    found = find_callable(module, class_name)
    if found is None:
        raise InputError(f"{kind} '{name}': the module has no such class.{suggest(class_name, dir(module))}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{kind} '{name}' should be a subclass of {base_name}.")
    return found


def require_fitting_arguments(
    function: Callable[..., Any], arguments: Mapping[str, Any], problem: str, positional: int = 0
) -> None:
    """Tells wrong arguments in a config from a TypeError inside the user's constructor."""
    signature = inspect.signature(function)
    try:
        signature.bind(*[None] * positional, **arguments)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[positional:]) or "no arguments"
        raise InputError(f"{problem}: {error}. It takes: {known}.") from None


def unquoted_numbers(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, int | float]:
    """Those `arguments` that are numbers in quotes, where `function` has a number as the default or type."""
    numbers: dict[str, int | float] = {}
    with contextlib.suppress(ValueError):  # a function in C may have no signature
        for name, parameter in inspect.signature(function).parameters.items():
            is_number = type(parameter.default) in (int, float) or parameter.annotation in (int, float)
            if is_number and isinstance(text := arguments.get(name), str):
                with contextlib.suppress(ValueError):
                    numbers[name] = int(text) if text.lstrip("+-").isdigit() else float(text)
    return numbers
