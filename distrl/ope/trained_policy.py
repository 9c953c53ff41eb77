"""Makes a `Target` of a checkpoint, by running its policy with connectors, views, masks and memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from distrl.agent.recorder import action_mapping, flat_actions, require_not_a_game
from distrl.agent.spec import AgentSpec, load_acting
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.interfaces import Distribution
from distrl.core.parameters import prefixed, section
from distrl.core.specs import MASK, Array, Arrays, Column
from distrl.datasets.episodes import Episodes
from distrl.networks.shapes import STATE
from distrl.ope.features import pooled
from distrl.ope.target import (
    DRAWS,
    GREEDY_ACTION,
    NO_DENSITY,
    OnProgress,
    StepArrays,
    Target,
    action_frequencies,
    deterministic_log_prob,
)
from distrl.ope.validation import conform_to_spaces

_MAX_BATCH_VALUES = 1 << 23
_MAX_SLOTS = 4096
_MIN_LOG_PROB = -100.0  # a logged action may be one that the policy never takes, but inputs must be finite
_OTHER_CONNECTORS = "the policy and the logs have different action connectors"


class LoggedPolicyEvaluator:
    """Runs a trained policy through logged episodes. The constructor checks that they fit the policy."""

    def __init__(self, checkpoint: Checkpoint, episodes: Episodes, greedy: bool) -> None:
        config, spaces = checkpoint.config, checkpoint.spaces
        require_not_a_game(config, spaces, "Its value cannot be estimated from logs")
        self._greedy, self._spaces = greedy, spaces
        slots = min(_batch_slots(checkpoint), episodes.steps)
        parts, self._acting = load_acting(checkpoint, slots, np.random.default_rng(0))
        self._parts = parts
        self._window = Window(parts.views, parts.connectors, parts.slots)
        # Probabilities can be compared only between policies that have the same action connectors.
        self._has_same_connectors = list(episodes.action_connectors) == action_mapping(config)
        if self._has_same_connectors and episodes.choice is not None:  # the connectors count as environment
            episodes = replace(episodes, action=episodes.choice)
        self._applies_connectors = bool(config.action_connectors) and not self._has_same_connectors
        self._values = ActionValues(spaces.action, config.rescale_actions)
        if config.observation_keys and episodes.spaces:
            # The Q model keeps the keys that this policy does without: the logging one may have seen them.
            own = {part.path for part in spaces.observation}
            others = tuple(part for part in episodes.spaces.observation if part.path not in own)
            self._spaces = spaces.model_copy(update={"observation": spaces.observation + others})
        self._episodes = conform_to_spaces(episodes, self._spaces)
        self._require_columns(config)

    def target(self, rng: np.random.Generator, progress: OnProgress) -> Target:
        episodes, outputs, done = self._episodes, StepArrays(self._episodes), 0
        for rows, is_first in self._batches():
            outputs.put(rows, self._step(rows, is_first, rng))
            progress((done := done + len(rows)) / episodes.steps)
        memory = section("memory", outputs) | ({} if episodes.mask is None else {MASK: episodes.mask})
        memory = prefixed("policy", memory)
        return Target(
            episodes,
            "greedy" if self._greedy else "stochastic",
            self._values,
            episodes.obs | memory,
            self._spaces.columns() | {name: Column(array.shape[1:]) for name, array in memory.items()},
            outputs.get("probs"),
            outputs.get("draws"),
            outputs.get("log_prob"),
            NO_DENSITY if self._has_same_connectors else _OTHER_CONNECTORS,
        )

    def _batches(self) -> Iterator[tuple[Array, bool]]:
        """Yields steps [row], and whether the memory starts afresh. A slot follows one episode."""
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
            columns = self._log_prob_column(distribution, action) | columns
        if window.has_past:
            rewards = {"reward": episodes.reward[rows]}
            for name, key in parts.signal_keys.items():
                if key in episodes.signals:
                    rewards[name] = episodes.signals[key][rows]
            action = action.reshape(len(rows), *self._spaces.layout.column.shape)
            window.note({"action": action, "valid": True} | mask | rewards | columns, slots)
            window.advance(slots)
        memory = {
            name: pooled(array, parts.views.inputs.acting[name])
            for name, array in inputs.items()
            if self._is_memory(name)
        }
        if self._spaces.layout.continuous:
            memory[GREEDY_ACTION] = distribution.best().astype(np.float32)
        return prefixed("memory", memory) | self._target_actions(distribution, logged, rng)

    def _log_prob_column(self, distribution: Distribution, action: Array) -> Arrays:
        """What a view of `log_prob` would have held: in the policy's own units, and before any clipping."""
        unclipped = np.zeros((len(action), self._spaces.layout.continuous), np.int8)
        log_prob = distribution.log_prob(action, unclipped)
        return {} if log_prob is None else {"log_prob": np.maximum(log_prob, _MIN_LOG_PROB)}

    def _is_memory(self, name: str) -> bool:
        """Whether an input holds more than the observation. The exploration noise's state does not count."""
        view = self._parts.views.bound.get(name)
        return self._parts.connectors.carries if view is None else view.training or not name.startswith(STATE)

    def _target_actions(self, distribution: Distribution, logged: Array, rng: np.random.Generator) -> Arrays:
        """The target's `probs` or `draws`, and its `log_prob` of the logged actions if it has one."""
        layout = self._spaces.layout
        if layout.is_one_choice and not (self._greedy or self._applies_connectors):
            outputs = {"probs": distribution.shares.astype(np.float32)}
        else:
            drawn = [distribution.best()] if self._greedy else [distribution.draw(rng) for _ in range(DRAWS)]
            draws = np.stack([self._env_action(action) for action in drawn], 1)
            is_listed = layout.is_one_choice
            outputs = {"probs": action_frequencies(draws, self._values)} if is_listed else {"draws": draws}
        if not self._has_same_connectors or (self._greedy and layout.continuous):
            return outputs
        if self._greedy:
            return outputs | {"log_prob": deterministic_log_prob(draws[:, 0], logged)}
        log_prob = self._values.log_prob(distribution, logged)
        return outputs if log_prob is None else outputs | {"log_prob": log_prob}

    def _env_action(self, action: Array) -> Array:
        """The policy's action as the environment would receive it, [row, value]."""
        if not self._applies_connectors:
            return self._values.clipped(self._values.from_policy(action))
        column = self._spaces.layout.column
        shaped = action.reshape(len(action), *column.shape).astype(column.dtype)
        return flat_actions(self._parts.action_connectors.action(shaped, np.arange(len(action))))

    def _mask(self, rows: Array) -> Arrays:
        mask = self._episodes.mask
        return {MASK: mask[rows]} if self._parts.reader.masks and mask is not None else {}

    def _require_columns(self, config: Config) -> None:
        episodes, parts, noted = self._episodes, self._parts, self._window.noted
        fix = "Record the episodes with `distrl eval --record`, from a run with the same"
        chosen = parts.algorithm.columns(config.algorithm_settings, self._spaces.layout, config.network)
        if self._applies_connectors and (parts.action_connectors.carries or noted & chosen.keys()):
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


def _batch_slots(checkpoint: Checkpoint) -> int:
    """How many steps to run at once. Only a built agent knows the size of a step's inputs."""
    with checkpoint.as_file_error():
        inputs = AgentSpec(checkpoint.config, checkpoint.spaces, 1).views.inputs.acting
    values = sum(one.size for one in (inputs | checkpoint.spaces.columns()).values())
    return min(_MAX_BATCH_VALUES // values + 1, _MAX_SLOTS)
