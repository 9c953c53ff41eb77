"""Decides which code may run without the user's consent, as when a downloaded run or a learner names it.

Importing a module runs it, so every decision is made from source. docs/concepts/security.md has the rules.
"""

import contextlib
import functools
import importlib.metadata
import json
import os
import re
import shlex
import sys
from pathlib import Path

from distrl.core.consent import VARIABLE, used_names
from distrl.core.errors import InputError
from distrl.core.modules import (
    file_of,
    find_in,
    find_module,
    imported_names,
    is_installed,
    split_module,
    top_package,
)
from distrl.core.printing import printable

SIMULATOR_LIBRARIES = ("mjlab", "rsl_rl")  # their environments do without Gymnasium
ENV_LIBRARIES = ("gymnasium", "pettingzoo", *SIMULATOR_LIBRARIES)
_MAX_MODULES = 200  # searched for an import of those libraries

_RUNS_VARIABLE = "DISTRL_OPENED_RUNS"  # from a parent process

_opened_runs = set(map(Path, json.loads(os.environ.get(_RUNS_VARIABLE, "[]"))))


class UntrustedCode(InputError):
    """A name needs the user's consent."""


def refusal(kind: str, name: str, reason: str) -> UntrustedCode:
    return UntrustedCode(
        f"{kind} '{printable(name)}' {reason}, so distrl does not run it unasked. If you know that code and "
        f"want it run, set {VARIABLE}={printable(shlex.quote(name))} in the environment."
    )


def mark_run_opened(directory: Path) -> None:
    """Record that a stored run is being opened. Code that came with it does not count as the user's."""
    _opened_runs.update((Path(os.path.abspath(directory)), directory.resolve()))


def is_in_a_run(path: Path) -> bool:
    return any(map(path.is_relative_to, opened_runs()))


def has_run_in_local_package() -> bool:
    """Whether an opened run lies in a package of the working directory, which could hide an installed one."""
    here = Path.cwd()
    tops = {run.relative_to(here).parts[0] for run in opened_runs() if here in run.parents}
    return any((spec := find_in(str(here), top)) and spec.origin for top in tops)


def child_environment() -> dict[str, str]:
    """Variables that let a child process run what its parent may, and distrust the same runs."""
    names = ",".join([os.environ.get(VARIABLE, ""), *used_names()])
    runs = {}
    with contextlib.suppress(FileNotFoundError):  # a working directory that was deleted holds no code
        # A variable's size is limited, and one run for each folder of the working directory is enough.
        runs = {run.parts[: len(Path.cwd().parts) + 1]: str(run) for run in opened_runs()}
    return {VARIABLE: names, _RUNS_VARIABLE: json.dumps(list(runs.values()))}


def came_with_a_run(module: str) -> bool:
    """Whether the module is in an opened run, or in a folder of the working directory that contains one."""
    top = top_package(module)
    here, found = find_in(os.getcwd(), top), find_module(top)
    if top in sys.modules or not (here and found and here.origin == found.origin):
        return False
    folder, location = Path.cwd() / top, _location(module)
    holds_a_run = any(run.is_relative_to(one) for run in opened_runs() for one in (folder, folder.resolve()))
    return holds_a_run or is_in_a_run(folder) or bool(location and is_in_a_run(location.resolve()))


def is_users_own(module: str) -> bool:
    """Whether the module is in the working directory, and not in a virtual environment below it."""
    location = None if top_package(module) == "distrl" else _location(module)
    return bool(location and location.is_relative_to(Path.cwd()) and not is_installed(location.resolve()))


def is_built_on_gymnasium(module: str) -> bool:
    """Whether its package's imports lead to one of `ENV_LIBRARIES`, or to a package that requires one."""
    parts = module.split(".")
    modules = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
    is_plain = is_plain_file(module)
    for one in modules:  # the list grows during the loop
        if top_package(one) != parts[0] and not (is_plain and is_plain_file(one)):
            continue
        for name in one, *imported_names(one, in_functions=one == module):
            if top_package(name) in ENV_LIBRARIES:
                return True
            is_wanted = len(modules) < _MAX_MODULES and top_package(name) not in sys.stdlib_module_names
            if is_wanted and (imported := split_module(name)[0]) not in modules:
                modules.append(imported)
    return any(map(_requires_gymnasium, set(map(top_package, modules)) - sys.stdlib_module_names))


def is_plain_file(module: str) -> bool:
    """Whether the module is outside the installed packages, such as on PYTHONPATH."""
    return bool((path := file_of(find_module(module))) and not is_installed(path))


def _location(module: str) -> Path | None:
    """The module's file or folder. For a module that its package creates on import, the package's."""
    spec = find_module(split_module(module)[0])
    locations = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    return next((Path(os.path.abspath(one)) for one in locations or () if one), None)


def opened_runs() -> list[Path]:
    """The opened runs above or below the working directory, except those with code that the user allowed."""
    used = (file_of(find_module(name.rpartition(":")[0])) for name in used_names())
    own = [path for path in used if path and not is_installed(path)]
    here = Path.cwd()
    near = (run for run in _opened_runs if here.is_relative_to(run) or run.is_relative_to(here))
    return [run for run in near if not any(path.is_relative_to(run) for path in own)]


def _requires_gymnasium(package: str) -> bool:
    """Whether the package's metadata requires one of `ENV_LIBRARIES`, other than for an extra."""
    needed = re.compile(rf"({'|'.join(ENV_LIBRARIES)})(?![\w.-])(?!.*\bextra\s*==)", re.IGNORECASE)
    distributions = _distributions().get(package, ())
    return any(
        needed.match(line) for name in distributions for line in importlib.metadata.requires(name) or ()
    )


_distributions = functools.cache(importlib.metadata.packages_distributions)
