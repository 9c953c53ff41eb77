"""Where a learner starts: at the run's last checkpoint, at another run's weights, or from scratch."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from distrl.agent.provenance import origin_checkpoint, weights_digest
from distrl.agent.resolution import Request
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.comparison import FIXED_KEYS, differences
from distrl.config.policies import PolicySpec, policy_specs
from distrl.config.schema import Config
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.parameters import SEEN_REWARDS, ShapeMismatch
from distrl.core.spaces import Spaces, action_leaves
from distrl.learner.changed_keys import describe, key_changes, log_changes, with_changes
from distrl.learner.hardware import load_torch
from distrl.learner.outcome import is_finished
from distrl.learner.state import TrainState
from distrl.learner.warm_start import inherit_best, with_new_critic

log = logging.getLogger(__name__)

_SHAPING_KEYS = ("action_mask", "connectors", "action_connectors", "rewards")  # and the algorithm's own
_ON_CPU = Hardware("cpu", "eager")
_MAX_VALUE_LENGTH = 120  # of a value in a message


class ResumePoint(NamedTuple):
    config: Config
    spaces: Spaces
    stored: Checkpoint | None


def resumed(request: Request, stored: Checkpoint) -> ResumePoint:
    """Continues from `stored`. Changed settings, code or data are refused, unless `resume_changed` is set."""
    config = request.resumed(stored.config, stored.spaces, {one.key for one in stored.progress.changes})
    if config.demonstrations and not stored.config.demonstrations:
        raise InputError(
            f"{request.run_dir} holds a run that began without demonstrations. Choose another run_dir, and "
            f"to start from this run's weights add init_from={request.run_dir}."
        )
    config = config.model_copy(
        update={"demonstrations": config.demonstrations or stored.config.demonstrations}
    )
    keys, sources = key_changes(stored, config), request.changes(stored)
    if (keys or sources) and not config.resume_changed:
        as_it_is = f", or to resume it as it is, use {os.path.join(request.run_dir, 'config.yaml')}"
        raise InputError(
            f"{request.run_dir} holds a run, but {', and '.join([*map(describe, keys), *sources])}. For a "
            f"new run, choose another run_dir{'' if sources else as_it_is}. To go on with this one all the "
            "same, add resume_changed=true."
        )
    if sources:
        seen = tuple(f"{one.prefix}{SEEN_REWARDS}/" for one in policy_specs(config, stored.spaces))
        kept = {name: one for name, one in stored.learning.items() if not name.startswith(seen)}
        stored = replace(stored, learning=kept)
    if not is_finished(config, stored.progress):  # or nothing would be trained with the changes
        stored = with_changes(stored, config, keys)
        log_changes(stored)
    return ResumePoint(config, stored.spaces, stored)


def new_start(request: Request, has_local_actors: bool = False) -> ResumePoint:
    """Starts a new run. With `init_from`, it starts from a checkpoint at step 0 with the old weights."""
    request.require_startable()
    if len(request.new_run.policies) > 1:
        return _start_of_policies(request, has_local_actors)
    if not (path := request.new_run.init_from):
        return ResumePoint(request.new_run, request.spaces, None)
    with _naming("init_from", path):
        if (old := _origin(path, policy_specs(request.new_run, request.spaces)[0])) is None:
            raise InputError("that run has no network for these agents. Remove init_from.")
        spaces = _shared_spaces(old.spaces, request.spaces)
        config = request.started_from(old.config)
        load_torch(config, has_local_actors)
        return ResumePoint(config, spaces, _inherited(old, config, spaces))


def _start_of_policies(request: Request, has_local_actors: bool) -> ResumePoint:
    """Each policy has its own `init_from`, or the run's. The first checkpoint holds all that they give."""
    origins, spaces = {}, request.spaces
    for policy in policy_specs(request.new_run, spaces):
        if (path := policy.config.init_from) and not policy.settings.script:
            with _naming(f"policies.{policy.name}.init_from", path):
                if old := _origin(path, policy):
                    _shared_spaces(old.spaces, policy.spaces)
                    origins[policy.name] = old
                elif policy.settings.init_from or policy.settings.frozen:
                    raise InputError("that run has no network for this policy's agents, or of its name.")
                else:
                    log.info("%s has no network for the policy '%s', which starts anew.", path, policy.name)
    if not origins:
        return ResumePoint(request.new_run, spaces, None)
    config = request.policies_started_from({name: old.config for name, old in origins.items()})
    load_torch(config, has_local_actors)
    policies, parts = policy_specs(config, spaces), {}
    for policy in policies:
        if policy.settings.frozen:
            parts[policy.name] = replace(origins[policy.name], learning={}, critic={})
        elif policy.name in origins:
            with _naming(f"policies.{policy.name}.init_from", str(policy.config.init_from)):
                parts[policy.name] = _inherited(origins[policy.name], policy.config, policy.spaces)
        elif not policy.settings.script:
            with closing(TrainState(policy.config, policy.spaces, _ON_CPU, None)) as state:
                parts[policy.name] = state.snapshot()
    return ResumePoint(
        config, spaces, Checkpoint(config, spaces, Progress(), {}, {}, {}).with_parts(policies, parts)
    )


@contextmanager
def _naming(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot start from {key}={path}: {error}") from None


def preview_start(request: Request, has_local_actors: bool = False) -> ResumePoint:
    """Where a learner would start. This neither claims the run's directory nor writes to it."""
    stored = RunDirectory(request.run_dir).resume_point()
    return resumed(request, stored) if stored else new_start(request, has_local_actors)


def _origin(path: str, policy: PolicySpec) -> Checkpoint | None:
    """The old run's only policy, or the one that played this policy's agents, or that of the same name."""
    old = origin_checkpoint(path)
    if not (old.progress.version or old.config.init_from):
        if not old.learning:
            raise InputError("that run's best policy is the untrained one. Give the run's directory.")
        raise InputError("that run ended before its first batch. Train it first, or remove init_from.")
    if len(old.config.policies) > 1:
        networks = [one for one in policy_specs(old.config, old.spaces) if not one.settings.script]
        networks.sort(key=lambda one: one.settings.frozen)
        same = [one for one in networks if not {*one.spaces.agents}.isdisjoint(policy.spaces.agents)]
        if not (same := same or [one for one in networks if one.name == policy.name]):
            return None
        if len(same) > 1:
            log.info("Of the policies in %s, '%s' is taken.", path, same[0].name)
        old = old.part(same[0])
    if (algorithm := old.config.algorithm) != policy.config.algorithm and not policy.settings.frozen:
        raise InputError(
            f"algorithm is {algorithm} there and {policy.config.algorithm} here. Set algorithm={algorithm}."
        )
    if ALGORITHMS[algorithm].searches and policy.settings.frozen:
        raise InputError(f"a frozen policy cannot search, as {algorithm} does. Make it the eval_opponent.")
    return old.without_pool()


def _shared_spaces(old: Spaces, found: Spaces) -> Spaces:
    """Checks that the old run's spaces fit. The number of a policy's agents may change."""
    if old.observation == found.without_pixels().observation:  # see `Spaces.fit`
        found = found.model_copy(update={"observation": old.observation})
    there, here = _described(old), _described(found)
    if (old.observation, old.action, old.is_game) == (found.observation, found.action, found.is_game):
        return found
    what = next((name for name in there if there[name] != here.get(name)), None)
    values = (
        [str(one.get(what, "absent"))[:_MAX_VALUE_LENGTH] for one in (there, here)] if what else (old, found)
    )
    raise InputError(
        f"the spaces differ: {what or 'the environment'} has {values[0]} there and {values[1]} here. Choose "
        "a run on an environment with the same spaces, or remove init_from."
    )


def _described(spaces: Spaces) -> dict[str, str]:
    parts = {
        part.name: part.model_dump(exclude={"path"}, exclude_defaults=True) for part in spaces.observation
    }
    for index, leaf in enumerate(leaves := list(action_leaves(spaces.action))):
        parts["action" + f"[{index}]" * (len(leaves) > 1)] = leaf.model_dump(exclude_defaults=True)
    return {name: ", ".join(f"{key} {value}" for key, value in one.items()) for name, one in parts.items()}


def _inherited(old: Checkpoint, config: Config, spaces: Spaces) -> Checkpoint:
    if changes := differences(old.config, config, FIXED_KEYS):
        raise InputError(f"{'; '.join(changes)}. Leave that out, and the old run's value is used.")
    with closing(TrainState(config, spaces, _ON_CPU, None)) as state:
        is_frozen = old.policy_name and not (old.learning or old.critic)  # and so it has no critic
        if is_frozen:
            old = replace(old, critic=state.policy_snapshot().critic, path=None)
        if config.central_critic and old.spaces.central != spaces.central:
            old = with_new_critic(state, old)
        try:
            if old.learning:
                state.inherit(old)
            else:
                inherit_best(state, old)
        except ShapeMismatch as mismatch:
            changes = differences(old.config, config, (*_SHAPING_KEYS, ALGORITHMS[config.algorithm].section))
            fix = (
                f"Of these keys, set those that shape the networks as they were: {'; '.join(changes)}"
                if changes
                else "Use the code that the old run was trained with"
            )
            raise InputError(f"the networks differ: {mismatch}. {fix}.") from None
        state.progress.origin_digest = weights_digest(old)
        state.progress.origin_steps = old.progress.env_steps
        return state.snapshot()
