"""Builds the training config for a channel that is given by name or as a file."""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from distrl.config import yaml_text
from distrl.config.schema import experiment_keys
from distrl.config.sources import Tree, UserConfig, flattened, from_command_line, merged, presets
from distrl.core.errors import InputError, suggest
from distrl.envs.channels.channel import BUILT_IN
from distrl.envs.channels.tables import NOTES, read_channel

log = logging.getLogger(__name__)

_PRESET = "ddpg-capacity"
_SET_BY_THE_COMMAND = ("env", "env_args", "env_args.channel", "env_args.alphabet")


def channel_config(name: str, overrides: Sequence[str]) -> UserConfig:
    """A file's tables go into the config, so that actors need no copy and an edited file is a new run."""
    for override in overrides:
        key, equals, _ = override.partition("=")
        if not (key and equals):
            raise InputError(f"'{override}' is not key=value, and '{name}' is already the channel. Give one.")
        if key in _SET_BY_THE_COMMAND:
            raise InputError(
                f"{key} follows from the channel. Leave it out; alphabet=N sizes a built-in one."
            )
        if key != "alphabet" and get_close_matches(key, ["alphabet"]):
            raise InputError(f"unknown key '{key}'. Did you mean 'alphabet'?")
    given = from_command_line([str(presets()[_PRESET]), *overrides])
    keys = dict(given.keys)
    channel, alphabet = _name_or_tables(name), keys.pop("alphabet", None)
    if keys["algorithm"] not in ("ddpg", "td3"):
        raise InputError(f"algorithm is {keys['algorithm']!r}, but `capacity` trains with ddpg or td3.")
    if unreached := (~read_channel(channel, alphabet, name).reachable).nonzero()[0].tolist():
        log.warning("%s starts in state 0, from where no input leads to the states %s.", name, unreached)
    env_args = {"channel": channel} | ({} if alphabet is None else {"alphabet": alphabet})
    keys = merged(keys, {"env_args": env_args})
    return replace(given, keys={"run_dir": _default_run_dir(name, keys)} | keys, origin=_PRESET)


def _default_run_dir(name: str, keys: Tree) -> str:
    """Unlike in `train`, other `steps` make another run: a finished one has no learning rate left."""
    chosen = sorted(experiment_keys(flattened(keys)).items()), keys["steps"]
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(name).stem)[:60]
    return os.path.join("runs", f"capacity-{stem}-{hashlib.sha256(repr(chosen).encode()).hexdigest()[:6]}")


def _name_or_tables(name: str) -> object:
    path = Path(os.path.expanduser(name))
    if name in BUILT_IN and not os.path.isfile(path):
        return name
    if not os.path.exists(path):
        raise InputError(
            f"'{name}' is not a file or a built-in channel ({', '.join(BUILT_IN)}).{suggest(name, BUILT_IN)}"
        )
    tables = yaml_text.read(path, name)
    if not isinstance(tables, dict):
        return None  # or text in a file would be taken for a built-in channel's name
    return {key: value for key, value in tables.items() if key not in NOTES}
