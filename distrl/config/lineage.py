"""What the config of a run with `init_from` owes to the run that it starts from."""

from collections.abc import Iterable

from distrl.config.schema import Config, experiment_keys
from distrl.config.sources import Tree, flattened
from distrl.core.errors import InputError

# With other values, the same weights would be another policy.
FIXED_KEYS = ("network", "normalize_observations", "rescale_actions", "views")
_KEPT_KEYS = (*FIXED_KEYS, "observation_clip", "connectors", "action_connectors")
_HARMLESS = ("network.initializer",)


def kept_keys(old: Config) -> Tree:
    """Those that are the old run's unless the user sets them."""
    return {key: value for key, value in old.plain().items() if key in _KEPT_KEYS}


def differences(old: Config, new: Config, within: Iterable[str]) -> list[str]:
    """Of the keys `within` these sections, each as a phrase."""
    there, here = (experiment_keys(flattened(one.plain())) for one in (old, new))
    return [
        f"{key} is {there.get(key, 'not set')} there and {here.get(key, 'not set')} here"
        for key in there | here
        if there.get(key) != here.get(key) and key.partition(".")[0] in within and key not in _HARMLESS
    ]


def origin_on_resuming(asked: Config, stored: Config) -> str | None:
    """`init_from` stays what the run began with."""
    if asked.init_from and not stored.init_from:
        raise InputError(
            f"init_from starts a new run, but {asked.run_dir} already holds one. Choose another run_dir, or "
            "remove init_from to resume."
        )
    return stored.init_from
