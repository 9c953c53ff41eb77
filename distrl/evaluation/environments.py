"""Puts the environment that a user gives an evaluation in place of the run's own."""

import functools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym

from distrl.agent.call_trust import require_trusted_calls
from distrl.checkpoint.call_history import NO_CALLS
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.config.sources import UserConfig, gather, merged
from distrl.config.validation import validate
from distrl.core.consent import give_consent
from distrl.core.errors import InputError
from distrl.core.script_code import (
    SCRIPT_PREFIX,
    PickledCode,
    is_script_name,
    known_code,
    pickle_callable,
    using,
)
from distrl.core.trust import UntrustedCode
from distrl.envs.script_envs import SPEC, find_pickled_env, name_env
from distrl.envs.source import EnvSource, preparing_envs

log = logging.getLogger(__name__)

_MAX_LAYERS = 64
_FROM_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_trained_here: dict[str, PickledCode | None] = {}  # the script's `env` of each run, by its directory


def remember_env(run_dir: str | os.PathLike[str], env: PickledCode | None) -> None:
    """A config holds only the name of a script's environment, and names such as `<lambda>` repeat."""
    _trained_here[os.path.realpath(run_dir)] = env


def is_instance(env: Any) -> bool:
    return not isinstance(env, type) and hasattr(env, "step")


@contextmanager
def given_environment(
    checkpoint: Checkpoint, env: Any, env_args: Any, wrappers: Any, pickles: bool
) -> Iterator[Checkpoint]:
    """Yields the checkpoint with a config that names what was given. None stands for the run's own.

    If nothing was given, each environment that is made in the block gets the checkpoint's calls.
    It `pickles` a script's environment for workers, or for the digest by which a recording knows it.
    """
    config = checkpoint.config
    if not isinstance(env_args, Mapping | None):
        raise InputError(f"env_args is {env_args!r:.80}, but should be a dict, such as {{'size': 9}}.")
    if is_instance(env):
        _require_usable(env, env_args, wrappers is None and bool(config.wrappers), pickles)
    with ExitStack() as resources:
        if (is_own := env is None) and is_script_name(config.env) and not known_code(config.env):
            resources.enter_context(using(_remembered_env(checkpoint)))
        name, code = _named(env, config, pickles, resources)
        if code:
            resources.enter_context(using(code))
        inherited = config.env_args if name is None else _accepted(name, env, config.env_args)
        given = {"env_args": dict(env_args or {})} | ({} if wrappers is None else {"wrappers": wrappers})
        keys = merged({"env_args": inherited}, gather(None, given).keys)
        checked = validate(UserConfig(config.plain() | keys))
        changed = config.model_copy(update={key: getattr(checked, key) for key in keys})
        if code:  # or `on_environment` would stand in for it
            changed = changed.model_copy(update={"env": name, "vectorize": True})
        placed = resources.enter_context(
            on_environment(replace(checkpoint, config=changed), None if code else name)
        )
        if is_own and not env_args and wrappers is None:
            require_trusted_calls(config, checkpoint.progress.calls.methods)
        else:
            placed = _without_calls(placed, may_mislead=bool(inherited) and not env_args)
        with preparing_envs(placed.progress.calls.apply):
            yield placed


@contextmanager
def on_environment(checkpoint: Checkpoint, env: str | None) -> Iterator[Checkpoint]:
    """Yields the checkpoint with `env` in place of its own environment.

    An environment from a script is also replaced for an opponent that was trained by the same script.
    """
    config = checkpoint.config
    give_consent(env)
    try:
        # Refuses a wrong name before it replaces anything.
        EnvSource(env or config.env, config.env_args, config.wrappers)
    except UntrustedCode as error:
        raise InputError(f"{checkpoint.path}: {error}") from None
    if env is None:
        yield checkpoint
        return
    replacement = PickledCode(config.env, lambda **arguments: EnvSource(env, arguments).single())
    with using(replacement if config.env.startswith(SCRIPT_PREFIX) else None):
        # With `vectorize`, an evaluation looks whether it is a batched simulator.
        yield replace(checkpoint, config=config.model_copy(update={"env": env, "vectorize": True}))


def _without_calls(checkpoint: Checkpoint, may_mislead: bool) -> Checkpoint:
    """A call would undo the user's choice of a level. It `may_mislead` if the run's first one is left."""
    if methods := checkpoint.progress.calls.methods:
        log.log(
            logging.WARNING if may_mislead else logging.INFO,
            "The run has called %s. With another env, env_args or wrappers, an evaluation makes no calls.",
            ", ".join(sorted(methods)),
        )
    return replace(checkpoint, progress=checkpoint.progress.model_copy(update={"calls": NO_CALLS}))


def _remembered_env(checkpoint: Checkpoint) -> PickledCode | None:
    home = checkpoint.path.absolute().parent.parent if checkpoint.path else checkpoint.config.run_dir
    if (env := _trained_here.get(os.path.realpath(os.path.expanduser(home or "")))) is None:
        try:
            find_pickled_env(checkpoint.config.env)
        except InputError as error:
            raise InputError(f"{error} Give it to distrl.evaluate as env.") from None
    return env and env.as_pickled("env")


def _named(
    env: Any, config: Config, pickles: bool, resources: ExitStack
) -> tuple[str | None, PickledCode | None]:
    """Unless it `pickles`, a callable may hold anything."""
    if env is None or isinstance(env, str):
        give_consent(env)
        if not (env and pickles and name_env(env)):
            return env, None
        env = functools.partial(gym.make, env, disable_env_checker=True)  # only this script registers it
    elif is_instance(env):
        resources.enter_context(_kept_open(instance := env))
        name = _name_of(type(getattr(env, "unwrapped", env)), config)
        return name, PickledCode(name, lambda: instance, fingerprint=str(id(env)))
    elif not callable(env):
        raise InputError(
            f"env is {env!r:.80}, but should be an id, an environment, or a callable that makes one."
        )
    name = _name_of(env, config)
    code = pickle_callable(env, "env") if pickles else PickledCode(name, env, fingerprint=str(id(env)))
    return name, replace(code, name=name)


def _name_of(make: Any, config: Config) -> str:
    if is_script_name(config.env) and config.eval_opponent:  # an opponent from the same script has that name
        return config.env
    make = getattr(make, "func", make)
    return SCRIPT_PREFIX + getattr(make, "__name__", type(make).__name__)


def _accepted(name: str, env: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the run's `env_args` that another environment takes, and that it does not set itself."""
    if is_instance(env):
        return {}
    own = getattr(env, "keywords", {})  # of a partial
    source = EnvSource(name, {SPEC: arguments[SPEC]} if SPEC in arguments else {})
    always = (SPEC, "max_episode_steps") if isinstance(env, str) else ()  # `gymnasium.make` takes the second
    accepted = {}
    for key, value in arguments.items():
        with suppress(ValueError):  # a function in C may have no signature
            if key in always or source.is_simulator or source.takes(key):
                accepted[key] = value
    if left_out := sorted(arguments.keys() - accepted.keys() - {SPEC}):
        log.info("'%s' does not take the run's env_args %s.", name, ", ".join(left_out))
    return {key: value for key, value in accepted.items() if key not in own}


def _require_usable(instance: Any, env_args: Any, gets_wrappers: bool, pickles: bool) -> None:
    if env_args or pickles:
        raise InputError(
            f"env is an instance of {type(instance).__name__}, but env_args, workers and record "
            "need to know how it is made. Pass the class, or a function that makes one."
        )
    for _ in range(_MAX_LAYERS if gets_wrappers else 0):
        if getattr(instance, "unwrapped", instance) is instance:
            return
        if not isinstance(instance, _FROM_MAKE):
            raise InputError(
                f"env is already wrapped in {type(instance).__name__}, and the run has wrappers too. If it "
                "has all of those, pass wrappers=[]. Otherwise list those that it lacks in `wrappers`."
            )
        instance = instance.env


@contextmanager
def _kept_open(instance: Any) -> Iterator[None]:
    """An evaluation closes what it has opened, but this one is its caller's."""
    own = vars(instance).get("close")
    instance.close = lambda **options: None
    try:
        yield
    finally:
        del instance.close
        if own:
            instance.close = own
