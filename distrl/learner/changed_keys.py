"""The settings that a run changes as it resumes: which they are, and what they do to its stored state."""

import json
import logging
from dataclasses import replace
from typing import Any

from distrl.checkpoint.file import Checkpoint
from distrl.checkpoint.progress import KeyChange
from distrl.config.comparison import adjustable_values
from distrl.config.policies import policy_specs
from distrl.config.schema import Config
from distrl.config.sources import flattened
from distrl.core.errors import InputError
from distrl.core.printing import printable

log = logging.getLogger(__name__)

_MAX_LETTERS = 80  # of a key or value in a message
_MAX_LOGGED = 10


def key_changes(stored: Checkpoint, config: Config) -> list[KeyChange]:
    """How the adjustable keys of `config` differ from the run's. Both must have the same algorithm."""
    before, now = adjustable_values(stored.config), adjustable_values(config)
    for old, new in zip(*(policy_specs(one, stored.spaces) for one in (stored.config, config)), strict=True):
        own = [*flattened(old.settings.own_keys), *flattened(new.settings.own_keys)]
        for values, policy in ((before, old), (now, new)) if new.settings.is_trained else ():
            values |= {
                f"policies.{new.name}.{key}": value
                for key, value in adjustable_values(policy.config).items()
                if any(f"{one}.".startswith(f"{key}.") for one in own)
            }
    return [
        KeyChange(step=stored.progress.env_steps, key=key, old=before.get(key), new=value)
        for key, value in now.items()
        if value != before.get(key)
    ]


def describe(change: KeyChange) -> str:
    old, new = (json.dumps(one).replace('"', "")[:_MAX_LETTERS] for one in (change.old, change.new))
    return f"{printable(change.key[:_MAX_LETTERS])} was {old}, now {new}"


def with_changes(stored: Checkpoint, config: Config, changes: list[KeyChange]) -> Checkpoint:
    """Records the changes, and drops the state that would bring their old values back."""
    if stored.progress.schedule_progress >= 1:
        for change in changes:
            _require_usable_start(change)
    restarted = config.algorithm_settings.restarted_state
    names = (
        restarted.get(change.key.split(".", 3 if change.key.startswith("policies.") else 1)[-1])
        for change in changes
    )
    prefixes = [one.prefix for one in policy_specs(config, stored.spaces)]
    # `[` begins an item.
    heads = tuple(f"{head}{name}{border}" for name in names if name for head in prefixes for border in "/[")
    learning = {name: one for name, one in stored.learning.items() if not f"{name}/".startswith(heads)}
    progress = stored.progress.model_copy(update={"changes": (*stored.progress.changes, *changes)})
    return replace(stored, progress=progress, learning=learning)


def log_changes(stored: Checkpoint) -> None:
    """Earlier changes are shown too, since they still hold where a command leaves their keys out."""
    for change in stored.progress.changes[-_MAX_LOGGED:]:
        log.info("Changed at step %s: %s.", f"{change.step:,}", describe(change))


def _require_usable_start(change: KeyChange) -> None:
    """A schedule that has ended stays at its `end`, so a new `start` would have no effect."""
    if _is_schedule(change.new) and not (
        _is_schedule(change.old) and _start(change.old) == _start(change.new)
    ):
        raise InputError(
            f"{describe(change)}, but this run's schedules have ended, so only `end` would count. Give a "
            "plain number. For a new schedule, start another run from this one with init_from."
        )


def _is_schedule(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"start", "end"}


def _start(schedule: Any) -> Any:
    return schedule["start"]
