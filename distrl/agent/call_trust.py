"""Decides which of an environment's methods a checkpoint, or a learner without keys, may call.

An installed environment may have methods that unpickle or delete a file, so only the user's own are free.
"""

import re
import sys
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import Any

from distrl.config.schema import Config
from distrl.core.consent import give_consent, has_consent, mark_used, save_consent
from distrl.core.entries import split
from distrl.core.modules import find_callable
from distrl.core.script_code import is_script_name, script_object
from distrl.core.trust import is_users_own, refusal
from distrl.envs.source import EnvSource


def allow_call(config: Config, method: str) -> None:
    """The user has called it, so this machine may call it again on the same kind of environment."""
    give_consent(name := _consent_name(config, method))
    mark_used(name)
    save_consent(name)


def require_trusted_calls(config: Config, methods: Collection[str]) -> None:
    for method in sorted(methods):
        if not (has_consent(name := _consent_name(config, method)) or _is_users_own(config, method)):
            raise refusal("The run's call", name, "is of a method that your own code does not define")


def _consent_name(config: Config, method: str) -> str:
    return "call:" + re.sub(r"[^\w./-]", ".", f"{config.env}/{method}")


def _is_users_own(config: Config, method: str) -> bool:
    for name, maker in _makers(config):
        for kind in _classes_of(maker):
            if isinstance(function := getattr(kind, method, None), FunctionType):
                is_in_script = is_script_name(name) and function.__module__ == "__main__"
                if is_in_script or is_users_own(function.__module__):
                    return True
    return False


def _makers(config: Config) -> Iterator[tuple[str, Any]]:
    """The names of the environment and its wrappers, each with the class or function behind it."""
    yield config.env, EnvSource.of(config).receiver()  # which also imports the wrappers, within the rules
    for name, _ in map(split, config.wrappers):
        module, _, attribute = name.rpartition(":")
        is_script = is_script_name(name)
        yield (
            name,
            script_object(name, "wrapper") if is_script else find_callable(sys.modules[module], attribute),
        )


def _classes_of(maker: Any) -> list[type]:
    """A class itself, or those that a function mentions."""
    found = [maker := getattr(maker, "func", maker)]  # of a partial
    if isinstance(maker, FunctionType):
        found = list(map(maker.__globals__.get, maker.__code__.co_names))
    return [one for one in found if isinstance(one, type)]
