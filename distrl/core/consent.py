"""The names of code, `module:name`, that the user has chosen. Any other is held to the rules of `trust`.

To choose a name is to type it, to list it in DISTRL_TRUST, or to have trained with it before.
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
_used: set[str] = set()  # by this process, with consent or by the rules


def give_consent(keys: Any) -> None:
    """To each name within keys that the user wrote, or that come from a learner with the user's keys."""
    _given.update(filter(CODE_NAME.fullmatch, texts_in(keys)))


def has_consent(name: str) -> bool:
    return name in _given or name in os.environ.get(VARIABLE, "").split(",") or os.path.exists(_record(name))


def note_use(name: str) -> None:
    _used.add(name)


def used_names() -> list[str]:
    return sorted(_used)


def remember(config: Any) -> None:
    """Once a run has started, so that its user can open it later. Without a cache the rules still apply."""
    with contextlib.suppress(OSError):
        for record in map(_record, _used.intersection(texts_in(config))):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()


def texts_in(tree: Any) -> Iterator[str]:
    waiting, seen = [tree], set()  # a list that has not been validated yet may hold itself
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            waiting += (*value, *value.values()) if isinstance(value, dict) else value


def _record(name: str) -> Path:
    """With the module's file, since a downloaded run may bring a module of the same name."""
    path = file_of(find_module(name.rpartition(":")[0]))
    return cache_directory() / "trained" / hashlib.sha256(ascii((name, str(path))).encode()).hexdigest()
