"""A trained policy led through logged episodes, with its connectors, views, masks and memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from distrl.agent.loading import load_acting
from distrl.agent.recorder import flat_actions, own_action_connectors, require_one_sided
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.interfaces import Distribution
from distrl.core.parameters import prefixed, section
from distrl.core.specs import MASK, Array, Arrays, Column, take
from distrl.datasets.episodes import Episodes
from distrl.networks.shapes import STATE
from distrl.ope.models.features import pooled
from distrl.ope.target import AIM, DRAWS, NO_DENSITY, StepArrays, Target, certain_log_prob, shares_of
from distrl.ope.validation import conformed

_VALUES_AT_ONCE = 1 << 23
_MOST_SLOTS = 4096
_LEAST_LOG_PROB = -100.0  # a logged action may be one that the policy never takes, and inputs are finite
_OTHER_CONNECTORS = "the policy and the logs have different action connectors"


class LoggedPolicyEvaluator:
    """Making one checks that the episodes fit the policy."""

    def __init__(self, checkpoint: Checkpoint, episodes: Episodes, greedy: bool) -> None:
        config, spaces = checkpoint.config, checkpoint.spaces
        require_one_sided(config, spaces, "It cannot be judged from logs")
        self._greedy, self._spaces = greedy, spaces
        slots = min(_fitting_slots(checkpoint), episodes.steps)
        parts, self._acting = load_acting(checkpoint, slots, np.random.default_rng(0))
        self._parts = parts
        self._window = Window(parts.views, parts.connectors, parts.slots)
        self._is_comparable = list(episodes.action_connectors) == own_action_connectors(config)
        if self._is_comparable and episodes.choice is not None:  # the connectors count as environment
            episodes = replace(episodes, action=episodes.choice)
        self._is_converted = bool(config.action_connectors) and not self._is_comparable
        self._values = ActionValues(spaces.action, config.rescale_actions)
        self._episodes = episodes = conformed(episodes, spaces)
        self._require_columns(config)

    def target(self, rng: np.random.Generator, advance: Callable[[float], None]) -> Target:
        episodes, found, done = self._episodes, StepArrays(self._episodes), 0
        for rows, is_first in self._batches():
            found.put(rows, self._step(rows, is_first, rng))
            advance((done := done + len(rows)) / episodes.steps)
        recalled, observed = section("seen", found), self._spaces.columns()
        if episodes.mask is not None:
            recalled[MASK] = episodes.mask
        recalled = prefixed("policy", recalled)
        columns = observed | {name: Column(one.shape[1:]) for name, one in recalled.items()}
        return Target(
            *(
                episodes,
                "greedy" if self._greedy else "stochastic",
                self._spaces.action,
                episodes.obs | recalled,
                columns,
            ),
            *(found.get("shares"), found.get("draws"), found.get("log_prob")),
            obstacle=NO_DENSITY if self._is_comparable else _OTHER_CONNECTORS,
        )

    def _batches(self) -> Iterator[tuple[Array, bool]]:
        """Steps for the first slots, and whether they follow on from none."""
        episodes, slots = self._episodes, self._parts.slots
        if not self._parts.remembers(self._window):
            for start in range(0, episodes.steps, slots):
                yield np.arange(start, min(start + slots, episodes.steps)), True
            return
        longest_first = np.argsort(-episodes.lengths, kind="stable")
        for group in np.split(longest_first, range(slots, episodes.count, slots)):
            starts, lengths = episodes.starts[group], episodes.lengths[group]
            for time in range(lengths[0]):
                yield starts[lengths > time] + time, time == 0

    def _step(self, rows: Array, is_first: bool, rng: np.random.Generator) -> Arrays:
        episodes, parts, window, slots = self._episodes, self._parts, self._window, np.arange(len(rows))
        if is_first:
            window.clear()
            parts.connectors.clear()
        obs = {name: episodes.obs[name][rows].astype(one.dtype) for name, one in parts.reader.columns.items()}
        mask, logged = self._mask(rows), episodes.action[rows]
        inputs = window.inputs(parts.connectors.record(obs, slots), slots)
        action = self._values.to_policy(logged)
        distribution, columns = self._acting.retrace(inputs | mask, action)
        if "log_prob" in window.noted:
            columns = self._as_if_drawn(distribution, action) | columns
        if window.has_past:
            signals = {name: episodes.signals.get(key) for name, key in parts.signal_keys.items()}
            paid = take(
                {"reward": episodes.reward} | {n: s for n, s in signals.items() if s is not None}, rows
            )
            action = action.reshape(len(rows), *self._spaces.layout.column.shape)
            window.note({"action": action, "valid": True} | mask | paid | columns, slots)
            window.advance(slots)
        described = parts.views.inputs.acting
        seen = {name: pooled(one, described[name]) for name, one in inputs.items() if self._is_history(name)}
        if self._spaces.layout.continuous:
            seen[AIM] = distribution.best().astype(np.float32)
        return prefixed("seen", seen) | self._choices(distribution, logged, rng)

    def _as_if_drawn(self, distribution: Distribution, action: Array) -> Arrays:
        """For a view of `log_prob`, which acting notes in the policy's own terms and before any clipping."""
        unclipped = np.zeros((len(action), self._spaces.layout.continuous), np.int8)
        log_prob = distribution.log_prob(action, unclipped)
        return {} if log_prob is None else {"log_prob": np.maximum(log_prob, _LEAST_LOG_PROB)}

    def _is_history(self, name: str) -> bool:
        """Whether an input holds more than the observation. Noise does not outlast the action it made."""
        view = self._parts.views.bound.get(name)
        return self._parts.connectors.carries if view is None else view.training or not name.startswith(STATE)

    def _choices(self, distribution: Distribution, logged: Array, rng: np.random.Generator) -> Arrays:
        layout, found = self._spaces.layout, {}
        drawn = [distribution.best()] if self._greedy else []
        if layout.is_one_choice and not (self._greedy or self._is_converted):
            found["shares"] = distribution.shares.astype(np.float32)
        else:
            drawn = drawn or [distribution.draw(rng) for _ in range(DRAWS)]
            draws = np.stack([self._sent(one) for one in drawn], 1)
            if layout.is_one_choice:
                found["shares"] = shares_of(draws, self._values)
            else:
                found["draws"] = draws
        if not self._is_comparable or (self._greedy and layout.continuous):
            return found
        if self._greedy:
            log_prob: Array | None = certain_log_prob(draws[:, 0], logged)
        else:
            log_prob = self._values.log_prob(distribution, logged)
        return found if log_prob is None else found | {"log_prob": log_prob}

    def _sent(self, action: Array) -> Array:
        if not self._is_converted:
            return self._values.clipped(self._values.from_policy(action))
        column = self._spaces.layout.column
        given = action.reshape(len(action), *column.shape).astype(column.dtype)
        return flat_actions(self._parts.action_connectors.action(given, np.arange(len(action))))

    def _mask(self, rows: Array) -> Arrays:
        mask = self._episodes.mask
        return {MASK: mask[rows]} if self._parts.reader.masks and mask is not None else {}

    def _require_columns(self, config: Config) -> None:
        episodes, parts, noted = self._episodes, self._parts, self._window.noted
        fix = "Record the episodes with `distrl eval --record`, from a run with the same"
        chosen = parts.algorithm.columns(config.algorithm_settings, self._spaces.layout, config.network)
        if self._is_converted and (parts.action_connectors.carries or noted & chosen.keys()):
            raise InputError(
                f"The policy remembers what it gave its action connectors, which {episodes.source} does not "
                f"say. {fix} action_connectors."
            )
        for column, key in parts.signal_keys.items():
            if column in noted and key not in episodes.signals:
                raise InputError(
                    f"The policy sees info['{key}'], which {episodes.source} lacks. {fix} rewards."
                )
        if parts.reader.masks and episodes.mask is None:
            raise InputError(
                f"The policy was trained with masks, and {episodes.source} does not say which actions were "
                f"legal. Log each step's {MASK}, or name yours with --column {MASK}=NAME. "
                "`distrl eval --record` keeps the masks of a run that has them."
            )


def _fitting_slots(checkpoint: Checkpoint) -> int:
    """Parts are built for a number of slots, and only built ones know how large a slot's inputs are."""
    with checkpoint.blamed():
        inputs = AgentSpec(checkpoint.config, checkpoint.spaces, 1).views.inputs.acting
    values = sum(one.size for one in (inputs | checkpoint.spaces.columns()).values())
    return min(_VALUES_AT_ONCE // values + 1, _MOST_SLOTS)
