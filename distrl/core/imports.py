"""Imports code that may be missing: the user's own, named as `module:name`, and extras such as numba."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

from distrl.core.consent import has_consent, mark_used
from distrl.core.errors import InputError, blame, suggest
from distrl.core.modules import derives_from, find_callable, find_module, top_package
from distrl.core.trust import (
    came_with_a_run,
    has_run_in_local_package,
    is_in_a_run,
    is_users_own,
    opened_runs,
    refusal,
)

Function = TypeVar("Function", bound=Callable[..., Any])

# What to `pip install` for each optional module.
_EXTRAS = {
    "ale_py": "ale-py",
    "envpool": "envpool",
    "mpe2": "mpe2",
    "pettingzoo": "pettingzoo",
    "pyspiel": "open_spiel numba",
}


def require_extra(user: str, extra: str, modules: Sequence[str], packages: str = "") -> None:
    """Check for an extra without importing it. `packages` are pip's names, if they differ from `modules`."""
    if not all(map(importlib.util.find_spec, modules)):
        raise InputError(
            f"{user} needs the {extra} extra. Run `pip install {packages or ' '.join(modules)}`."
        )


def import_module(module_name: str, kind: str, name: str) -> ModuleType:
    """Import a module that distrl itself names. `kind` and `name` say in errors what needs it."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise _missing(module_name, kind, name) from None


def require_module(name: str, kind: str) -> str:
    """Check that the module of `module:name` exists, without importing it, and return its name."""
    module_name, _, attribute = name.rpartition(":")
    if module_name == "__main__" or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(
            f"{kind} '{name}': actors cannot import '{module_name}'. Put the code in a module, such as "
            f"my_{kind}.py in the working directory, and name it as my_{kind}:{attribute}."
        )
    # A package may make modules as it is imported.
    if not (module_name in sys.modules or find_module(top_package(module_name))):
        raise _missing(module_name, kind, name)
    return module_name


def import_trusted(name: str, kind: str, is_allowed: Callable[[], bool], reason: str) -> ModuleType:
    """Import the module of `module:name`, if the trust rules allow it.

    Without consent, the module must be the user's own or pass `is_allowed`. `reason` explains a refusal.
    """
    module_name = require_module(name, kind)
    if is_consented := has_consent(name):
        mark_used(name)
    if module_name in sys.modules:  # importing it again runs nothing
        return import_module(module_name, kind, name)
    if not is_consented:
        if came_with_a_run(module_name):
            raise refusal(kind, name, "is in a folder that came with the run")
        if "__main__" in module_name.split(".") or not (is_users_own(module_name) or is_allowed()):
            raise refusal(kind, name, reason)
    # A run's files could shadow any module that this one imports.
    may_search_here = is_consented or is_users_own(module_name) or not opened_runs()
    with (
        _working_directory() if may_search_here and not is_in_a_run(Path.cwd()) else contextlib.nullcontext()
    ):
        return import_module(module_name, kind, name)


@contextlib.contextmanager
def _working_directory() -> Iterator[None]:
    """Search the working directory first during this import only, so it cannot shadow distrl's later ones."""
    here = os.getcwd()
    sys.path.insert(len(sys.path) if has_run_in_local_package() else 0, here)
    try:
        yield
    finally:
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)


def _missing(module_name: str, kind: str, name: str) -> InputError:
    if (package := _EXTRAS.get(top := top_package(module_name))) and not find_module(top):
        return InputError(f"{kind} '{name}' needs a package. Run `pip install {package}`.")
    return InputError(
        f"{kind} '{name}': there is no module '{module_name}' in {os.getcwd()} or among the installed "
        "packages. Run from the directory that holds it, or install it."
    )


def import_class(name: str, kind: str, base: type, base_name: str) -> Any:
    """Import a subclass of `base` that is named as `module:Class`."""
    class_name, reason = name.rpartition(":")[2], f"is not known to be a subclass of {base_name}"
    with blame(kind, name):
        module = import_trusted(name, kind, lambda: derives_from(name.replace(":", "."), (base,)), reason)
    found = find_callable(module, class_name)
    if found is None:
        raise InputError(f"{kind} '{name}': the module has no such class.{suggest(class_name, dir(module))}")
    _require_subclass(found, name, kind, base, base_name)
    mark_used(name)
    return found


def find_class(name: str, kind: str, base: type, base_name: str) -> Any:
    """Like `import_class`, but the class may also be from a script or notebook."""
    from distrl.core.script_code import is_script_name, script_object  # imports Gymnasium, which is slow

    if not is_script_name(name):
        return import_class(name, kind, base, base_name)
    with blame(kind, name):
        found = script_object(name, kind)
    _require_subclass(found, name, kind, base, base_name)
    return found


def _require_subclass(found: Any, name: str, kind: str, base: type, base_name: str) -> None:
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{kind} '{name}' should be a subclass of {base_name}.")


def require_numba() -> None:
    if importlib.util.find_spec("numba") is None:
        raise InputError("Tree search and the built-in games need a package. Run `pip install numba`.")


def kernel(function: Function) -> Function:
    """Compile with numba. Its cache only notices changes to the function's file, so keep callees there."""
    require_numba()
    import numba

    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # no directory for the cache can be written
        return cast(Function, numba.njit(function, **options))
