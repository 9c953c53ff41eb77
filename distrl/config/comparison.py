"""Compares a config with that of an earlier run, which it resumes or starts from with `init_from`."""

import functools
import json
import os
from collections.abc import Collection, Iterable
from typing import Any

from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config, experiment_keys
from distrl.config.sources import Tree, flattened, nested
from distrl.core.printing import printable
from distrl.core.script_code import without_fingerprints

# A run with `init_from` cannot change these, since the same weights would then act differently.
FIXED_KEYS = (
    "network",
    "normalize_observations",
    "rescale_actions",
    "views",
    "critic_keys",
    "central_critic",
)
_KEPT_KEYS = (*FIXED_KEYS, "observation_clip", "connectors", "action_connectors")
_HARMLESS = ("network.initializer",)
_MAX_LETTERS = 80  # of one key or value in a message


def kept_keys(old: Config) -> Tree:
    """The keys that a run with `init_from` takes from the old run, unless the user sets them."""
    plain, section = old.plain(), ALGORITHMS[old.algorithm].section
    shaping = {key: plain[section][key] for key in old.algorithm_settings.network_keys}
    return {key: value for key, value in plain.items() if key in _KEPT_KEYS} | {section: shaping}


def stored_defaults(defaults: Tree, stored: Config) -> Tree:
    """A resumed run's own values for these defaults, which may have changed since it started."""
    plain = stored.plain()
    return {
        section: {key: plain[section][key] for key in defaults.get(section, ()) if key in plain[section]}
        for section in (ALGORITHMS[stored.algorithm].section, "network")
    }


def differences(old: Config, new: Config, within: Iterable[str]) -> list[str]:
    """For `init_from`: describe each key `within` these sections that differs."""
    return [
        f"{key} is {there} there and {here} here"
        for key, there, here in _changed_keys(old, new)
        if key.partition(".")[0] in within and key not in _HARMLESS
    ]


def experiment_changes(old: Config, new: Config) -> list[str]:
    """For resuming: describe each key that makes `new` another experiment, even with consent."""
    owners = ["", *(f"policies.{name}." for name, one in new.policies.items() if one.is_trained)]
    adjustable = tuple(f"{owner}{key}." for key in adjustable_values(new) for owner in owners)
    return [
        _describe_change(*one) for one in _changed_keys(old, new) if not f"{one[0]}.".startswith(adjustable)
    ]


def adjustable_values(config: Config) -> dict[str, Any]:
    """The plain value of each key that a resumed run may change, by its dotted name. A schedule is whole."""
    section, values = ALGORITHMS[config.algorithm].section, {}
    settings = config.plain()[section]
    for key in config.algorithm_settings.adjustable_keys:
        *parents, name = key.split(".")
        holder = functools.reduce(lambda tree, part: tree.get(part) or {}, parents, settings)
        if name in holder:
            values[f"{section}.{key}"] = holder[name]
    return values


def kept_settings(stored: Config, changed: Collection[str], has_consent: bool) -> Tree:
    """The algorithm's settings that a resumed run keeps, unless the user sets them.

    Consent is only for the keys that the user gives, and one that has been `changed` does not go back to its
    default.
    """
    kept = {key: value for key, value in adjustable_values(stored).items() if has_consent or key in changed}
    return nested({key.partition(".")[2]: value for key, value in kept.items()})


def _describe_change(key: str, before: str, now: str) -> str:
    """A long value is shown from shortly before the first difference."""
    is_long = max(len(before), len(now)) > _MAX_LETTERS
    alike = len(os.path.commonprefix([before, now]))  # noqa: RUF071 (these are not paths)
    start = max(0, alike - _MAX_LETTERS // 2) if is_long else 0
    return f"{_excerpt(key, 0)} was {_excerpt(before, start)}, now {_excerpt(now, start)}"


def _changed_keys(old: Config, new: Config) -> list[tuple[str, str, str]]:
    texts = (without_fingerprints(json.dumps(one.plain())) for one in (old, new))
    before, now = (experiment_keys(flattened(json.loads(text))) for text in texts)
    return [
        (key, str(before.get(key, "not set")), str(now.get(key, "not set")))
        for key in before | now
        if before.get(key) != now.get(key)
    ]


def _excerpt(text: str, start: int) -> str:
    end = start + _MAX_LETTERS
    return "..." * (start > 0) + printable(text[start:end]) + "..." * (end < len(text))
