"""A digest of a script's code and the values that it refers to, which is the same in every process."""

import hashlib
import io
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

_ADDED_BY_PYTHON = ("__", "_abc_")  # prefixes of a class's attributes


def code_fingerprint(make: object, pickled: bytes) -> str:
    try:
        _StablePickler(stable := io.BytesIO()).dump(make)
    except Exception:  # it calls the user's `__repr__` on the members of sets
        return hashlib.sha256(pickled).hexdigest()
    return hashlib.sha256(stable.getvalue()).hexdigest()


class _StablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles without what differs between two runs of a script: paths, line numbers, ids and set order.

    A plain cloudpickle holds all of those, and `inspect.getsource` sees neither the values that code refers
    to nor a class in a notebook. The digest of this pickle is part of a run's default directory name, so any
    change to its bytes keeps stored runs from being resumed.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: set[type] = set()

    def persistent_id(self, one: Any) -> Any:
        if isinstance(one, CodeType):
            return one.co_code, one.co_consts, one.co_names
        if isinstance(one, set | frozenset):
            return sorted(map(repr, one))
        if isinstance(one, dict) and one.keys() >= {"__name__", "__package__"}:  # a function's module
            return one["__name__"]
        if not (isinstance(one, type) and self._is_pickled_by_value(one)):
            return None
        if one in self._classes:
            return one.__qualname__
        self._classes.add(one)
        members = vars(one).items()
        own = {
            key: it
            for key, it in members
            if isinstance(it, FunctionType) or not key.startswith(_ADDED_BY_PYTHON)
        }
        return one.__qualname__, one.__bases__, own

    def _is_pickled_by_value(self, kind: type) -> bool:
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return kind.__module__ in by_value or "<locals>" in kind.__qualname__
