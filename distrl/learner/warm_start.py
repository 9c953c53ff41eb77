"""Completes a checkpoint for `init_from`: a `best` one has no state to go on learning from."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import SECTIONS, Checkpoint
from distrl.checkpoint.layout import CHECKPOINTS
from distrl.config.comparison import experiment_changes
from distrl.core.errors import InputError
from distrl.core.parameters import with_networks_of
from distrl.core.specs import Arrays
from distrl.learner.state import TrainState

log = logging.getLogger(__name__)

_ADVICE = "Give the run's directory, or one of its other checkpoints."


def inherit_best(state: TrainState, best: Checkpoint) -> None:
    """`TrainState.inherit` from the best policy and its critic. May raise `ShapeMismatch`.

    What the file lacks comes from the latest checkpoint of its run, if that is beside it: what connectors
    such as `rnd` have learned, and the other modules of a user's algorithm.
    """
    latest = _latest_beside(best)
    if not (latest or best.critic):
        raise InputError(f"it holds only the policy that acts, and no critic. {_ADVICE}")
    rest = latest.learning if latest else state.snapshot().learning
    own = _policy_as_learned(best.policy, rest) | best.critic
    own |= {key: one for name, one in own.items() if (key := name.replace("/weights/", "/target/")) in rest}
    if not latest:
        with_networks_of(own, rest)  # no network may be left as it was initialised
    state.inherit(replace(best, learning=rest | own))
    began = state.parameters.weights.named()
    networks = (
        name for name in best.policy if "." in name or "/" in name
    )  # the others are schedules' values
    if not all(np.allclose(began[name], best.policy[name], 1e-4, 1e-6) for name in networks):
        raise InputError(
            f"it holds the policy only in the form that acts, which cannot be trained. {_ADVICE}"
        )
    if latest and not best.critic and latest.progress.version != best.progress.version:
        log.info(
            "All but the networks that act come from %s, since the best checkpoint lacks it.", latest.path
        )


def with_new_critic(state: TrainState, old: Checkpoint) -> Checkpoint:
    """`old` with the untrained critic of `state`, for a central critic whose input has changed."""
    log.info("The central critic's input has changed, so the critic starts anew.")
    new, sections = replace(state.snapshot(), critic=state.policy_snapshot().critic), dict[str, Any]()
    for name in SECTIONS:
        arrays, fresh = getattr(old, name), getattr(new, name)
        sections[name] = arrays | {key: fresh[key] for key in arrays.keys() & fresh.keys() if "critic" in key}
    return replace(old, **sections)


def _policy_as_learned(policy: Arrays, learning: Arrays) -> Arrays:
    """The published weights under their keys in a `FlatOptimizer`'s state, or in that of a user's modules."""
    places = (
        (f"{head}{name}", one) for name, one in policy.items() for head in ("weights/", "constants/", "")
    )
    return {key: one for key, one in places if key in learning}


def _latest_beside(best: Checkpoint) -> Checkpoint | None:
    if best.path and (folder := best.path.absolute().parent).name == CHECKPOINTS:
        with contextlib.suppress(InputError):
            latest = RunDirectory(folder.parent).latest().of_policy(best.policy_name or None)
            if latest.config.algorithm == best.config.algorithm:
                return None if experiment_changes(best.config, latest.config) else latest
    return None
