"""Starts a run from Python, where `env` may be a callable and a callback may watch the metrics."""

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distrl.config.sources import UserConfig
from distrl.core.errors import RunError
from distrl.envs.callables import name_env, require_no_instance
from distrl.envs.recipe import PickledEnv, using
from distrl.learner.outcome import ActorsLost, Interrupted, Run
from distrl.learner.reporter import Callback
from distrl.learner.startup import run_learner


def train(given: UserConfig, function: Callable[[dict[str, Any]], object] | None, started: float) -> Run:
    """Implements `distrl.train`. A signal or an error in the callback is raised once the run is saved."""
    callback = None if function is None else Callback(function)
    given, recipe = with_named_env(given)
    signal_number = None
    try:
        with using(recipe):
            run = run_learner(given, local_actors=True, started=started, callback=callback)
    except ActorsLost as lost:
        raise RunError(f"{lost} {lost.cause or ''}".rstrip()) from None
    except Interrupted as interrupted:
        signal_number, run = interrupted.signal, interrupted.run
    if signal_number:
        signal.raise_signal(signal_number)
    if callback and callback.error is not None:
        callback.error.add_note(f"The run is saved in {run.dir}.")
        raise callback.error
    return run


def with_named_env(given: UserConfig) -> tuple[UserConfig, PickledEnv | None]:
    """Replaces a callable `env` by its name. One that actors cannot import is also returned, pickled."""
    require_no_instance(env := given.keys.get("env"))
    if (named := name_env(env)) is None:
        return given, None
    name, arguments, recipe = named
    keys = given.keys | {"env": name}
    if arguments and isinstance(own := keys.get("env_args") or {}, dict):
        keys["env_args"] = arguments | own
    return replace(given, keys=keys), recipe
