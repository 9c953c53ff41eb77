"""Refuses, before a run starts, a reward signal that names nothing in its environment's info.

A key that only a rare event brings is in none of the first infos, like a misspelt one. But the environment's
code has to spell it, so a key is refused only if it is neither spelt there nor seen.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.connectors.defaults import action_pipeline
from distrl.core.errors import InputError, blame_environment, suggest
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays
from distrl.envs.agents import AgentBatch
from distrl.envs.batch import LoopBatch
from distrl.envs.draws import seeded
from distrl.envs.reader import StepReader
from distrl.envs.source import EnvSource
from distrl.envs.spelling import is_spelt, words_in
from distrl.exploration.sampling import ActionSampler

_MOST_STEPS, _MOST_SECONDS = 1000, 3.0
_MOST_DEPTH = 8


def require_known_signals(config: Config, spaces: Spaces) -> None:
    if not (keys := AgentSpec(config, spaces, 1).signal_keys):
        return
    source = EnvSource(config.env, config.env_args)
    with seeded(0), blame_environment(config.env), closing(source.single()) as env:
        words = words_in([env, source.vector_creator()])
        unspelt = {key: column for column, key in keys.items() if not is_spelt(key, words)}
        seen = _keys_seen(env, config, spaces, unspelt) if unspelt else set()
    for key in sorted(unspelt.keys() - seen):
        hint = suggest(key, seen) or suggest(key, filter(str.isidentifier, words))
        raise InputError(
            f"rewards.{unspelt[key].removeprefix('reward/')} names nothing: no connector makes it, the first "
            f"steps of '{config.env}' gave no info['{key}'], and its code does not spell that key.{hint} If "
            "only a rare event brings it, let the other steps give it as 0."
        )


class _KeyReader(StepReader):
    """Notes the keys in each step's info. Nested ones are joined by dots."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(spaces, config.action_mask, {})
        self.seen: set[str] = set()

    def listed_signals(self, infos: Sequence[Any]) -> Arrays:
        self.seen.update(key for info in infos for key in _keys(info))
        return {}


def _keys_seen(env: Any, config: Config, spaces: Spaces, wanted: Collection[str]) -> set[str]:
    """With random legal actions, until all that are `wanted` have come."""
    reader, layout, slots = _KeyReader(config, spaces), spaces.layout, spaces.slots_per_env
    sample, connectors = (
        ActionSampler(layout),
        action_pipeline([], spaces.action, slots, seed=0, unsquash=True),
    )
    sample.set_spread(np.zeros(layout.continuous))
    batch, rng = (AgentBatch if spaces.agents else LoopBatch)([env], reader), np.random.default_rng(0)
    mask, deadline = batch.reset(0).mask, time.monotonic() + _MOST_SECONDS
    for _ in range(_MOST_STEPS):
        batch.send(connectors.action(sample(np.zeros((slots, layout.size)), mask, rng)[0]))
        mask = batch.receive().mask
        if reader.seen.issuperset(wanted) or time.monotonic() > deadline:
            break
    return reader.seen


def _keys(info: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(info, Mapping) and prefix.count(".") <= _MOST_DEPTH:
        for key, value in info.items():
            yield f"{prefix}{key}"
            yield from _keys(value, f"{prefix}{key}.")
