"""Gathers the keys that a user gave: a file or preset, with overrides on top."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from distrl.config import yaml_text
from distrl.config.script_keys import with_named_code
from distrl.core.arguments import UnsupportedValue, YamlScalar, encoded, is_tagged
from distrl.core.consent import give_consent
from distrl.core.errors import InputError, suggest
from distrl.core.trust import mark_run_opened

_PRESETS = Path(__file__).with_name("presets")
_TEXT_KEYS = ("env", "run_dir", "init_from", "metrics_host")  # run_dir=007 names a directory, not a number

_ARGUMENTS = (("env_args",), ("network", "encoder_args"))  # these reach the user's code as they are

Tree = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class UserConfig:
    """Nested keys as the user gave them, before validation and defaults."""

    keys: Tree
    origin: str = ""  # the file or preset, if there is one
    overridden: frozenset[str] = frozenset()  # the dotted keys that came from overrides

    def origin_of(self, key: str) -> str:
        """The file's name as a prefix for a message about `key`, unless that came from an override."""
        related = (f"{one}.".startswith(f"{key}.") or key.startswith(f"{one}.") for one in self.overridden)
        return f"{self.origin}: " if self.origin and not any(related) else ""


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"), key=lambda path: path.stem)}


def gather(config: Source, overrides: Mapping[str, Any]) -> UserConfig:
    return gather_each(config, [overrides])[0]


def gather_each(config: Source, alternatives: Iterable[Mapping[str, Any]]) -> list[UserConfig]:
    """Apply each set of overrides to the config. The file is read only once, since it may be a pipe."""
    trees = list(map(nested, alternatives))
    give_consent(trees)
    if config is None or isinstance(config, Mapping):
        give_consent(keys := nested(config or {}))
        return [UserConfig(with_named_code(_overridden(keys, overrides))) for overrides in trees]
    name = os.fspath(config)
    keys = _read(name)
    return [_apply_overrides(keys, name, overrides) for overrides in trees]


def from_command_line(arguments: Iterable[str]) -> UserConfig:
    """Gather the arguments `[CONFIG] [key=value ...]`."""
    config, texts = split_arguments(arguments)
    return gather(config, {key: read_value(key, text) for key, text in texts.items()})


def split_arguments(arguments: Iterable[str]) -> tuple[str | None, dict[str, str]]:
    """Return the config's name, and the text of each override by key."""
    config = None
    texts: dict[str, str] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if equals and key and not os.path.isfile(argument):
            texts.pop(key, None)  # the last one wins, and keeps its place in the order
            texts[key] = text
        elif config is None:
            config = argument
        else:
            raise InputError(
                f"'{argument}' is not key=value, and '{config}' is already the config. Give one."
            )
    return config, texts


def read_value(key: str, text: str) -> Any:
    is_text = key in _TEXT_KEYS or text.startswith("#")  # YAML would take a colour for a comment
    return text if is_text else yaml_text.parse(text, f"The value of {key}", keeps_text=True)


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> Tree:
    """Merge sections recursively. Values in `top` win."""
    result = dict(base)
    for key, value in top.items():
        if value and _is_section(value) and is_tagged(result.get(key)) and "__dict__" in result[key]:
            raise InputError(f"'{key}' has keys that are not text, so give it whole, as in {key}={{0: 1.5}}.")
        both_sections = _is_section(value) and _is_section(result.get(key))
        result[key] = merged(result[key], value) if both_sections else value
    return result


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Turn `a: {b: 1}` into `a.b: 1`."""
    flat: Tree = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if _is_section(value) else {f"{prefix}{key}": value}
    return flat


def _is_section(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_tagged(value)


def holds_checkpoints(directory: Path) -> bool:
    """Whether this is a run's directory. A `checkpoints` folder alone is common in other projects."""
    return any(directory.glob(f"checkpoints/step-{'[0-9]' * 16}.safetensors"))


def relocated(record: Any, run_dir: Any, new_run_dir: Any) -> Any:
    """Move a `record` path inside `run_dir` to `new_run_dir`. Any other value, even an invalid one, stays."""
    if all(isinstance(one, str) and "\0" not in one for one in (record, run_dir, new_run_dir)):
        for absolute in (os.path.abspath, os.path.realpath):
            path, home = (Path(absolute(os.path.expanduser(one))) for one in (record, run_dir))
            if home in path.parents:
                return os.path.join(new_run_dir, path.relative_to(home))
    return record


def _apply_overrides(keys: Tree, name: str, overrides: Tree) -> UserConfig:
    path = Path(os.path.expanduser(name))
    if is_in_run := holds_checkpoints(path.parent):
        mark_run_opened(path.parent)
    if is_in_run and path.name == "config.yaml":
        # A run's own config resumes the run it lies in, which may have been moved or copied.
        old_run_dir, keys = keys.get("run_dir"), keys | {"run_dir": str(path.parent)}
        if "record" in keys:
            keys["record"] = relocated(keys["record"], old_run_dir, overrides.get("run_dir", keys["run_dir"]))
        if "actors" in overrides:
            keys.pop("envs_per_actor", None)  # so that the batch is shared among the new number
    return UserConfig(with_named_code(_overridden(keys, overrides)), name, frozenset(flattened(overrides)))


def _overridden(keys: Tree, overrides: Tree) -> Tree:
    """An empty `policies` has a meaning of its own, so it replaces that section."""
    return merged(keys, overrides) | ({"policies": {}} if overrides.get("policies") == {} else {})


def nested(keys: Mapping[Any, Any]) -> Tree:
    """Turn `a.b: 1` into `a: {b: 1}`."""
    tree: Tree = {}
    for dotted, value in keys.items():
        *sections, last = str(dotted).split(".")
        branch = {last: _plain(value, (*sections, last))}
        for name in reversed(sections):
            branch = {name: branch}
        tree = merged(tree, branch)
    return tree


def _plain(value: Any, key_path: tuple[Any, ...]) -> Any:
    """Convert to values that a file could hold. Only an argument for the user's code stays `YamlScalar`."""
    if isinstance(value, YamlScalar):
        return value if key_path[:-1] in _ARGUMENTS else value.value
    is_for_a_wrapper = key_path[0] == "wrappers" and len(key_path) > 2  # below the wrapper's name
    if is_for_a_wrapper or any(key_path[: len(head)] == head != key_path for head in _ARGUMENTS):
        with contextlib.suppress(UnsupportedValue):  # `validate` says why, and names the key
            return encoded(value)
        return value
    if isinstance(value, Mapping):
        return {key: _plain(inner, (*key_path, key)) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, key_path) for inner in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(name: str) -> Tree:
    path = Path(os.path.expanduser(name))
    if name in presets() and not os.path.isfile(path):
        path = presets()[name]
    if not os.path.exists(path):
        hint = suggest(name, presets()) or f" To name an environment, write env={name}."
        raise InputError(f"'{name}' is not a file or a preset (see `distrl presets`).{hint}")
    if os.path.isdir(path):
        raise InputError(f"'{name}' is a directory. To resume a run, give its {path / 'config.yaml'}.")
    keys = yaml_text.read(path, name, keeps_text=True)
    if not isinstance(keys, dict | None):
        raise InputError(f"{name} should hold lines of `key: value`, such as `env: CartPole-v1`.")
    counts = Counter(dotted for key, value in (keys or {}).items() for dotted in flattened({key: value}))
    if repeated := [dotted for dotted, count in counts.items() if count > 1]:
        raise InputError(f"{name}: the key '{repeated[0]}' is given twice; keep one.")
    return nested(keys or {})
