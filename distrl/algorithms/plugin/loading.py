"""Finds a user's algorithm, and checks all that can be told from its class."""

import functools
import inspect
from collections.abc import Mapping

from distrl.algorithms.plugin.bases import Algorithm
from distrl.algorithms.plugin.guards import ExportableAlgorithm, GuardedAlgorithm
from distrl.core.errors import InputError, blame
from distrl.core.imports import import_class
from distrl.core.interfaces import Exportable
from distrl.core.settings import Settings

_PUBLIC = "distrl.algorithms.plugin"


def load_algorithm(name: str) -> type[GuardedAlgorithm]:
    return _guarded(name, import_class(name, "algorithm", Algorithm, f"{_PUBLIC}.Algorithm"))


@functools.cache
def _guarded(name: str, kind: type[Algorithm]) -> type[GuardedAlgorithm]:
    if problem := _find_problem(kind):
        raise InputError(f"algorithm '{name}' {problem}.")
    with blame("algorithm", name):  # a stored config is read back from JSON
        kind.settings_type.model_validate(kind.settings_type().model_dump(mode="json"))
    shared = {one: getattr(kind, one) for one in ("section", "settings_type", "metrics", "is_learner_bound")}
    base = ExportableAlgorithm if issubclass(kind, Exportable) else GuardedAlgorithm
    return type(kind.__name__, (base,), {"name": name, "kind": kind, **shared})


def _find_problem(kind: type[Algorithm]) -> str | None:
    if inspect.isabstract(kind):
        return f"lacks these methods: {', '.join(sorted(kind.__abstractmethods__))}. Add them"
    for method in ("defaults", "columns", "total_envs"):
        if not isinstance(inspect.getattr_static(kind, method), staticmethod | classmethod):
            return f"is asked for `{method}` before it is built. Make that a @staticmethod"
    if not isinstance(getattr(kind, "section", None), str):
        return 'should name its section of a config. Add a line such as `section = "mine"` to the class'
    if not (isinstance(kind.settings_type, type) and issubclass(kind.settings_type, Settings)):
        return f"should have a subclass of {_PUBLIC}.Settings as its `settings_type`"
    if required := [key for key, field in kind.settings_type.model_fields.items() if field.is_required()]:
        return f"has no default for {kind.section}.{required[0]}. Give every setting one"
    if not isinstance(kind.metrics, Mapping) or not all(
        isinstance(text, str) for pair in kind.metrics.items() for text in pair
    ):
        return 'should have a dict of names and meanings as its `metrics`, such as {"loss": "The loss."}'
    return None
