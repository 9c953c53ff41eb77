"""A digest of the user's code in a run: its environment, and everything else that its config names.

The digest comes from the source, so it is the same on every machine. It leaves out comments, docstrings,
layout and unused definitions, since editing those does not change the experiment. Checkpoints store it, so a
change to how it is computed would stop their runs from resuming.
"""

import ast
import functools
import hashlib
import itertools
import pickletools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from distrl.config.schema import Config, experiment_keys
from distrl.config.script_keys import script_code
from distrl.core.consent import CODE_NAME, texts_in
from distrl.core.errors import RunError
from distrl.core.modules import file_of, find_module, imports_of, is_installed, parse, top_package
from distrl.core.script_code import PickledCode, module_frames
from distrl.envs.script_envs import name_callable
from distrl.envs.source import EnvSource
from distrl.transport.messages import ModuleDigest

MAX_MODULES = 500  # those nearest to the named code are read first
_MAX_PICKLED_ITEMS = 1_000_000
_IGNORED_PACKAGES = {"__main__", "distrl", "gymnasium", *sys.stdlib_module_names}
_DYNAMIC_LOOKUPS = {"globals", "__subclasses__"}


class ScriptFacts(NamedTuple):
    """What a digest takes from the process that runs a script. A learner in a child process is given them."""

    running: set[Path]  # the files whose top level is being run
    registrations: dict[str, tuple[set[str], list[str]]]  # by id, as `_registration` returns them

    @staticmethod
    def of(code: Iterable[PickledCode]) -> "ScriptFacts":
        running = {Path(frame.f_code.co_filename).resolve() for frame in module_frames()}
        env_ids = _pickled_texts(code) & gym.registry.keys()
        return ScriptFacts(running, {one: _registration(gym.registry[one]) for one in env_ids})


parents_facts: list[ScriptFacts] = []  # one in such a child, and else none


def code_digest(config: Config, source: EnvSource) -> str:
    """Empty where the config names no code but distrl's and Gymnasium's, or a simulator's."""
    parts, _ = _scan(config, source)
    return _sha256(repr(parts).encode()) if parts else ""


def module_digests(config: Config) -> list[ModuleDigest]:
    """A digest of each module, for actors. They are separate since another host may have one installed."""
    return _scan(config, EnvSource.of(config))[1]


def require_same_code(learners: Sequence[ModuleDigest]) -> None:
    """Compare modules with the learner's, before they are imported. One without source here is skipped."""
    for module, content_digest, names, digest in learners:
        content = _source_at_start(module)
        if content is None or _sha256(content) == content_digest:
            continue
        used = (one for one in _statements(content) or () if _is_reached(one, set(names)))
        if _digest_of(repr(list(_tokens(one))) for one in used) != digest:
            raise RunError(
                f"The module '{module}' has other code here than the learner started with. Install the same "
                "version on both, or undo the edit, and start the actor or the run again. To go on with the "
                "new code, restart the learner with resume_changed=true."
            )


@functools.cache
def _source_at_start(module: str) -> bytes | None:
    """Cached, because an actor that outlives its learner still runs the code that it first imported."""
    path = file_of(find_module(module))
    return path.read_bytes() if path and path.suffix == ".py" else None


def _scan(config: Config, source: EnvSource) -> tuple[list[str], list[ModuleDigest]]:
    """Return the texts that make up the run's digest, and the digest of each module."""
    keys = experiment_keys(config.plain()) | ({"env": None} if source.is_simulator else {})
    texts, code = set(texts_in(keys)), script_code(config)
    parts, pickled = [one.fingerprint for one in code], _pickled_texts(code)
    facts = parents_facts[0] if parents_facts else ScriptFacts.of(code)
    for env_id in sorted(pickled & facts.registrations.keys()):
        references, fingerprint = facts.registrations[env_id]
        texts, parts = texts | references, parts + fingerprint
    named = {found[1] for found in map(CODE_NAME.fullmatch, texts) if found}
    named = {module for module in named if top_package(module) not in _IGNORED_PACKAGES}
    named |= _modules_among(pickled, facts.running)
    if not named:
        return parts, []
    parts += (sources := _SourceScanner(named)).reachable_from(_names_in(texts | pickled))
    return parts, list(sources.digests())


class _SourceScanner:
    """Finds the top-level statements that named code can reach.

    It follows imports into modules that are not installed, and within the installed packages that are
    `named`.
    """

    def __init__(self, named: set[str]) -> None:
        self._packages = set(map(top_package, named))
        self._waiting, self._seen = sorted(named), set[str]()
        self._modules = 0
        self._unreached: list[tuple[ModuleSpec, ast.stmt]] = []
        self._parts: list[tuple[str, int, str]] = []
        self._contents: dict[str, str] = {}  # the digest of each module that has source
        self._used: dict[str, list[tuple[ast.stmt, str]]] = defaultdict(list)

    def digests(self) -> Iterator[ModuleDigest]:
        for module, content in self._contents.items():
            used = sorted(self._used[module], key=lambda one: (one[0].lineno, one[0].col_offset))
            names = sorted({name for statement, _ in used for name in _defined_by(statement)})
            yield ModuleDigest(module, content, names, _digest_of(text for _, text in used))

    def reachable_from(self, names: set[str]) -> list[str]:
        """Return the text of every statement that `names` lead to, directly or through other statements."""
        while True:
            while self._waiting:
                self._read(self._waiting.pop(0))
            candidates, self._unreached = self._unreached, []
            for spec, statement in candidates:
                if not _is_reached(statement, names) and names.isdisjoint(_DYNAMIC_LOOKUPS):
                    self._unreached.append((spec, statement))
                    continue
                tokens = list(_tokens(statement))
                self._parts.append((spec.name, statement.lineno, text := repr(tokens)))
                self._used[spec.name].append((statement, text))
                names |= _names_in(token for token in tokens if isinstance(token, str))
                self._waiting += _imported_by(statement, spec)
            if len(candidates) == len(self._unreached):
                return [module + text for module, _, text in sorted(self._parts)]

    def _read(self, module: str) -> None:
        if module in self._seen or top_package(module) in _IGNORED_PACKAGES or self._modules >= MAX_MODULES:
            return
        self._seen.add(module)
        if "." in module:
            self._waiting.append(module.rpartition(".")[0])
        if not ((spec := find_module(module)) and (path := file_of(spec))):
            return
        if is_installed(path) and not (top_package(module) in self._packages and path.suffix == ".py"):
            return
        self._modules += 1
        content = path.read_bytes()
        if (statements := _statements(content)) is None:
            self._parts.append((module, 0, _sha256(content)))
            return
        self._contents[spec.name] = _sha256(content)
        for statement in statements:
            self._unreached.append((spec, statement))
            if isinstance(statement, ast.Import | ast.ImportFrom):  # it is run even if nothing uses it
                self._waiting += _imported_by(statement, spec)


def _statements(content: bytes) -> list[ast.stmt] | None:
    return list(filter(_is_run_on_import, tree.body)) if (tree := parse(content)) else None


def _is_reached(statement: ast.stmt, names: set[str]) -> bool:
    return not (defined := _defined_by(statement)) or not names.isdisjoint(defined)


def _digest_of(texts: Iterable[str]) -> str:
    return _sha256("".join(texts).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _registration(spec: gym.envs.registration.EnvSpec) -> tuple[set[str], list[str]]:
    """For a registered id that a callable uses: its entry point, and a fingerprint of its other settings."""
    entry: Any = spec.entry_point or spec.vector_entry_point
    if isinstance(entry, str) and entry.startswith("__main__:"):
        entry = gym.envs.registration.load_env_creator(entry)
    if not isinstance(entry, str):
        name, _, pickled_env = name_callable(entry)
        entry = pickled_env.fingerprint if pickled_env else name
    if top_package(entry.partition(":")[0]) in _IGNORED_PACKAGES:
        return set(), []
    make = functools.partial(gym.make, entry, spec.max_episode_steps, **spec.kwargs)
    rest = name_callable(make).pickled_env
    return {entry}, [rest.fingerprint] if rest else []


def _pickled_texts(code: Iterable[PickledCode]) -> set[str]:
    items = (itertools.islice(pickletools.genops(one.pickled), _MAX_PICKLED_ITEMS) for one in code)
    return {value for _, value, _ in itertools.chain(*items) if isinstance(value, str)}


def _modules_among(texts: set[str], running: set[Path]) -> set[str]:
    """The user's modules that a pickle names. Code from the running script is in the pickle itself."""
    paths = {text: file_of(find_module(text)) for text in texts if top_package(text) not in _IGNORED_PACKAGES}
    return {name for name, path in paths.items() if path and not (is_installed(path) or path in running)}


def _names_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in re.split("[.:]", text)}


def _is_run_on_import(node: ast.AST) -> bool:
    """False for a docstring, and for an `if __name__ == "__main__"` block."""
    if isinstance(node, ast.If):
        return bool(node.orelse) or ast.unparse(node.test) != "__name__ == '__main__'"
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _defined_by(statement: ast.stmt) -> set[str]:
    """The names that a statement defines. Empty if it may have other effects, so that it always counts."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]) | ast.ClassDef(name=name, decorator_list=[]):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {one.asname or top_package(one.name) for one in aliases} - {"*"}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return set() if any(isinstance(node, ast.Call) for node in ast.walk(statement)) else {name}
    return set()


def _imported_by(statement: ast.stmt, spec: ModuleSpec) -> Iterator[str]:
    for node in ast.walk(statement):
        for _, name in imports_of(node, spec):
            yield from (name.rpartition(".")[0], name) if isinstance(node, ast.ImportFrom) else (name,)
        if isinstance(node, ast.Constant) and (found := CODE_NAME.fullmatch(str(node.value))):
            yield found[1]


def _tokens(statement: ast.stmt) -> Iterator[object]:
    """Serialise a statement. Unlike `ast.dump`, this ignores the empty fields that new Pythons may add."""
    waiting: list[Any] = [statement]
    while waiting:
        if not isinstance(node := waiting.pop(), ast.AST):
            yield node
            continue
        yield [type(node).__name__]
        for name, value in ast.iter_fields(node):
            values = list(filter(_is_run_on_import, value)) if isinstance(value, list) else [value]
            if values and value is not None:
                yield [name, len(values)]
                waiting += values
