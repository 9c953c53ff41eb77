"""Records which `module:name` code the user has allowed. Other names must pass the rules in `trust`.

The user allows a name by typing it, by listing it in DISTRL_TRUST, or by having trained with it before.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrl.core.machine import cache_directory
from distrl.core.modules import file_of, find_module

VARIABLE = "DISTRL_TRUST"
CODE_NAME = re.compile(r"([A-Za-z_][\w.]*):([\w./-]+)")

_given: set[str] = set()
_used: set[str] = set()  # the names that this process has run, with consent or under the rules


def give_consent(keys: Any) -> None:
    """Allow every name in `keys`, which the user wrote or an authenticated learner sent."""
    _given.update(filter(CODE_NAME.fullmatch, texts_in(keys)))


def has_consent(name: str) -> bool:
    return (
        name in _given
        or name in os.environ.get(VARIABLE, "").split(",")
        or os.path.exists(_consent_file(name))
    )


def mark_used(name: str) -> None:
    _used.add(name)


def used_names() -> list[str]:
    return sorted(_used)


def save_consent(config: Any) -> None:
    """Save the consent for a run that has started, so that its user can open it later."""
    with contextlib.suppress(OSError):
        for file in map(_consent_file, _used.intersection(texts_in(config))):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()


def texts_in(tree: Any) -> Iterator[str]:
    """Yield every string in nested dicts, lists and tuples, including the keys."""
    waiting, seen = [tree], set()  # a list that has not been validated yet may hold itself
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            waiting += (*value, *value.values()) if isinstance(value, dict) else value


def _consent_file(name: str) -> Path:
    """The file that marks consent. It depends on the module's path, since a download may reuse a name."""
    path = file_of(find_module(name.rpartition(":")[0]))
    return cache_directory() / "trained" / hashlib.sha256(ascii((name, str(path))).encode()).hexdigest()
