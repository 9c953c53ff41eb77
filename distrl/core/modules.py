"""Inspects Python modules through their source, without importing them."""

import ast
import contextlib
import functools
import importlib.util
import itertools
import os
import pkgutil
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_MAX_NAMES = 500  # followed in the search for a class's bases
_parser_lock = threading.Lock()  # Python 3.11 raises a SystemError if two threads build trees at once


def find_module(module: str) -> ModuleSpec | None:
    """Find a module as `import_module` would, with the working directory first."""
    parent, _, last = module.rpartition(".")
    if not last.isidentifier():
        return None
    if parent:
        package = find_module(parent)
        places = (package and package.submodule_search_locations) or ()
        return next(filter(None, (find_in(place, module) for place in places)), None)
    here = None if module in (*sys.modules, *sys.builtin_module_names) else find_in(os.getcwd(), module)
    if here and here.origin:
        return here
    with contextlib.suppress(ValueError, ImportError):  # a module that was made by hand
        return importlib.util.find_spec(module) or here
    return None


def find_in(directory: str, module: str) -> ModuleSpec | None:
    finder = pkgutil.get_importer(directory)
    return finder.find_spec(module) if finder else None


def find_callable(module: ModuleType | None, name: str) -> Callable[..., Any] | None:
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if module and callable(found) else None


def file_of(spec: ModuleSpec | None) -> Path | None:
    return Path(spec.origin).resolve() if spec and spec.origin and Path(spec.origin).is_file() else None


def is_installed(path: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def top_package(module: str) -> str:
    return module.partition(".")[0]


def parse(content: bytes) -> ast.Module | None:
    """Return None for what is not Python source, such as compiled code."""
    with _parser_lock, contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(content)
    return None


def imports_of(node: ast.AST, spec: ModuleSpec) -> Iterator[tuple[str, str]]:
    """For an import statement, yield each name that it binds with the dotted name that it imports."""
    match node:
        case ast.Import(names=aliases):
            yield from ((one.asname or one.name, one.name) for one in aliases)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            with contextlib.suppress(ImportError):  # it reaches above its package
                base = importlib.util.resolve_name("." * level + (module or ""), spec.parent)
                yield from ((one.asname or one.name, f"{base}.{one.name}") for one in aliases)


def imported_names(module: str, in_functions: bool) -> list[str]:
    """The dotted names that a module imports."""
    spec = find_module(module)
    return [name for node in _statements(spec, in_functions) if spec for _, name in imports_of(node, spec)]


def derives_from(dotted: str, bases: tuple[type, ...]) -> bool:
    """Whether the source shows `package.module.Name` to be a subclass of a base, defined in that package."""
    package, is_loaded = top_package(dotted), split_module(dotted)[0] in sys.modules
    names = [(dotted, is_loaded)]  # each with whether a class of the package has led to it
    for name, is_defined in itertools.islice(names, _MAX_NAMES):  # the list grows during the loop
        module, attributes = split_module(name)
        if module in sys.modules:
            found = find_callable(sys.modules[module], ".".join(attributes))
            if is_defined and isinstance(found, type) and issubclass(found, bases):
                return True
        elif attributes and (spec := find_module(module)):
            for target, is_base in _definitions(spec, ".".join(attributes)):
                entry = target, is_defined or (is_base and top_package(module) == package)
                if entry not in names:
                    names.append(entry)
    return False


def split_module(dotted: str) -> tuple[str, list[str]]:
    """Split a dotted name into the longest prefix that is a module, and the attributes after it."""
    module, *rest = dotted.split(".")
    while rest and find_module(f"{module}.{rest[0]}"):
        module += f".{rest.pop(0)}"
    return module, rest


def _definitions(spec: ModuleSpec, name: str) -> Iterator[tuple[str, bool]]:
    """Yield the dotted names that `name` refers to in a module, each with whether it is a base class."""
    for node in _statements(spec, in_functions=False):
        for bound, imported in imports_of(node, spec):
            if bound == "*":
                yield imported.removesuffix("*") + name, False
            elif f"{name}.".startswith(f"{bound}."):
                yield imported + name.removeprefix(bound), False
            elif bound == imported and top_package(bound) == top_package(name):  # `import a.b` binds `a`
                yield name, False
        match node:
            case ast.ClassDef(name=defined, bases=values) if defined == name:
                yield from ((f"{spec.name}.{ast.unparse(one).partition('[')[0]}", True) for one in values)
            case ast.Assign(targets=[ast.Name(id=defined)], value=value) if defined == name:
                yield f"{spec.name}.{ast.unparse(value)}", False


def _statements(spec: ModuleSpec | None, in_functions: bool) -> Iterator[ast.AST]:
    """Yield a module's statements, including nested ones."""
    path = file_of(spec)
    tree = _tree(path.read_bytes()) if path and path.suffix == ".py" else None
    waiting: list[ast.AST] = [tree] if tree else []
    while waiting:
        yield (node := waiting.pop())
        if in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            waiting += (one for one in ast.iter_child_nodes(node) if not isinstance(one, ast.expr))


_tree = functools.lru_cache(16)(parse)
