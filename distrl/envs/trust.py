"""Limits what the name of an `env` or a wrapper may import and call unasked, as in a stored run."""

import functools
import inspect
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym

from distrl.core.consent import has_consent, mark_used
from distrl.core.imports import import_trusted
from distrl.core.modules import derives_from, find_callable, imported_names, top_package
from distrl.core.trust import SIMULATOR_LIBRARIES, is_built_on_gymnasium, is_plain_file, is_users_own, refusal
from distrl.envs.batched import is_batched_class

_NOT_MAKERS = ("distrl", "gymnasium", *SIMULATOR_LIBRARIES, *sys.stdlib_module_names)  # their functions
_MJLAB_ENV = "mjlab.envs.ManagerBasedRlEnv"  # it has no base class
_ELSEWHERE = "is neither in the working directory nor in a package built on Gymnasium or PettingZoo"


def import_env(name: str, arguments: Mapping[str, Any], kind: str = "env") -> ModuleType:
    """Imports the module of `module:callable` or `module:Id-v0`, if the callable may get `arguments`."""
    module_name, _, attribute = name.rpartition(":")
    module = import_trusted(name, kind, lambda: is_built_on_gymnasium(module_name), _ELSEWHERE)
    if (found := find_callable(module, attribute)) and not has_consent(name):
        steps = attribute.split(".")  # `module:os.system` leads out of a harmless module
        owners = [functools.reduce(getattr, steps[:length], module) for length in range(1, len(steps))]
        if not (all(map(_is_allowed_owner, owners)) and _is_allowed_maker(_unwrapped(found), arguments)):
            raise refusal(kind, name, "is not known to make an environment")
        if any(base.__name__ == "RecordVideo" for base in getattr(_unwrapped(found), "__mro__", ())):
            raise refusal(kind, name, "writes files where its arguments say")
    if _unwrapped(found) is gym.make and ":" in (env_id := str(arguments.get("id"))):
        import_env(env_id, {})  # Gymnasium would import that module
    mark_used(name)
    return module


def _unwrapped(found: Any) -> Any:
    return _unwrapped(found.func) if isinstance(found, functools.partial) else found


def _is_allowed_owner(owner: Any) -> bool:
    if isinstance(owner, ModuleType):
        return is_users_own(owner.__name__) or is_built_on_gymnasium(owner.__name__)
    return _is_env_class(owner) or is_users_own(_module_name(owner))


def _is_allowed_maker(found: Any, arguments: Mapping[str, Any]) -> bool:
    """The module that defines it decides, since any other module may have imported it."""
    module = _module_name(found)
    if _is_env_class(found) or found is gym.make or is_users_own(module):
        return True
    if isinstance(found, type) or top_package(module) in _NOT_MAKERS:
        return False
    # An RL library also has functions that delete or unpickle whatever file they are given.
    return is_built_on_gymnasium(module) and (not arguments or is_plain_file(module) or _makes_envs(found))


def _makes_envs(function: Any) -> bool:
    """Whether it, or a function of its module that it uses, names an environment's class or `gym.make`."""
    functions = [inspect.unwrap(function)]
    for one in functions:  # which grows
        if not isinstance(one, FunctionType):
            continue
        names = one.__code__.co_names
        used = [one.__globals__.get(name, sys.modules.get(name)) for name in names]
        used += [vars(it).get(name) for it in used if isinstance(it, ModuleType) for name in names]
        imported = (name for name in imported_names(one.__module__, True) if name.rpartition(".")[2] in names)
        if any(it is gym.make or it is gym.make_vec or _is_env_class(it) for it in used) or any(
            name == _MJLAB_ENV or derives_from(name, _env_bases()) for name in imported
        ):
            return True
        helpers = (it for it in used if isinstance(it, FunctionType) and it.__module__ == one.__module__)
        functions += [it for it in helpers if it not in functions]
    return False


def _is_env_class(found: Any) -> bool:
    return isinstance(found, type) and (issubclass(found, _env_bases()) or is_batched_class(found))


def _env_bases() -> tuple[type, ...]:
    pettingzoo = sys.modules.get("pettingzoo")  # whoever has such a class has imported it
    return gym.Env, gym.vector.VectorEnv, *((pettingzoo.ParallelEnv, pettingzoo.AECEnv) if pettingzoo else ())


def _module_name(found: Any) -> str:
    return str(getattr(found, "__module__", ""))
