"""Gathers the steps of many environments or agents into episodes, with their probabilities."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrl.agent.code_digest import code_digest
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.interfaces import UNCLIPPED_ACTION, ActingProtocol
from distrl.core.parameters import prefixed, section
from distrl.core.spaces import Spaces
from distrl.core.specs import CENTRAL, EXPLORATION, MASK, Array, Arrays, ArraySpec, take
from distrl.datasets.chunks import NO_SEED, PIECE_COLUMNS, ChunkSpec, Origin
from distrl.envs.source import EnvSource

CHUNK_BYTES = 4 << 20
_VALUES_AT_ONCE = 1 << 22


def chunk_spec(config: Config, spaces: Spaces, agent: AgentSpec) -> ChunkSpec:
    require_not_a_game(config, spaces, "Its episodes cannot be recorded")
    number, action = ArraySpec((), "float64"), ArraySpec((len(ActionValues(spaces.action)),), "float64")
    columns = {name: column.spec for name, column in agent.reader.columns.items()} | {"action": action}
    columns |= dict.fromkeys(
        ("log_prob", "reward", *(f"reward/{key}" for key in agent.signal_keys.values())), number
    )
    if agent.reader.masks:
        columns[MASK] = ArraySpec((agent.reader.masks.size,), "bool")
    if config.action_connectors:
        columns["choice"] = action
    return ChunkSpec(spaces=spaces, columns=columns, action_connectors=action_mapping(config))


def max_chunk_bytes(spec: ChunkSpec) -> int:
    """The size limit of a chunk's arrays. It always fits one step and its episode's final observation."""
    return max(CHUNK_BYTES, _row_bytes(spec.columns) + _row_bytes(PIECE_COLUMNS | spec.final_columns))


def origin_of(config: Config) -> Origin:
    """Identify the environment and its current code. The policy's code, such as an encoder, is left out."""
    arguments = {name: value for name, value in config.env_args.items() if name != "render_mode"}
    alone = Config(env=config.env).model_copy(update={"env_args": arguments, "wrappers": config.wrappers})
    digest = code_digest(alone, EnvSource.of(alone))
    keys = alone.model_dump(mode="json", include={"env", "env_args", "wrappers"})
    return Origin(**keys, code_digest=digest)


def action_mapping(config: Config) -> list[Any]:
    """The settings that map a policy's choice to an action. Policies that share them can share a log."""
    if not config.action_connectors:
        return []
    return [*config.action_connectors, {"rescale_actions": config.rescale_actions}]


def require_not_a_game(config: Config, spaces: Spaces, refusal: str) -> None:
    """Refuse a two-player game. `refusal` says what cannot be done."""
    if spaces.is_game or (spaces.takes_turns and len(spaces.agents) > 1):
        raise InputError(
            f"'{config.env}' is a game, where a policy's value depends on its opponent. {refusal}; "
            "measure it with `distrl eval --opponent`."
        )


def _without_central(obs: Arrays) -> Arrays:
    """A recording holds each agent's own episodes."""
    return {name: one for name, one in obs.items() if name != CENTRAL}


class EpisodeRecorder:
    """Collects steps into chunks of episodes, for a recording.

    For each step, call `note_choice` and then `note_outcome` for the same slots. Several groups of slots may
    be waiting for outcomes, which must arrive in the order of their choices. Probabilities are computed for
    many steps at once, so call `chunks` before the policy's weights change.
    """

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        agent: AgentSpec,
        acting: ActingProtocol,
        log_prob: float | None,
        every: int = 1,
        seed: int = 0,
    ) -> None:
        """Every action has the given `log_prob`, or with None is drawn by `acting.explore`. One in `every`
        episodes is kept. Recorders that write to one file at the same time need different seeds.
        """
        self.spec = chunk_spec(config, spaces, agent)
        self._acting, self._log_prob = acting, log_prob
        self._values = ActionValues(spaces.action, config.rescale_actions)
        self._signal_keys = agent.signal_keys
        self._choices: deque[Arrays] = deque()  # steps that wait for their outcome
        self._steps: list[Arrays] = []  # in the order of time, each [slot, ...]
        self._finals: list[deque[Arrays]] = [deque() for _ in range(agent.slots)]
        self._unsent: list[list[Arrays]] = [[] for _ in range(agent.slots)]  # of each slot's episode
        self._pieces: deque[Arrays] = deque()
        self._no_final = {
            name: np.empty((0, *one.shape), one.dtype) for name, one in self.spec.final_columns.items()
        }
        self._first_id = int(np.random.default_rng([seed, 3]).integers(2**62))
        self._lengths = np.zeros(agent.slots, np.int64)
        self._every, self._numbers = every, np.arange(agent.slots)  # staggered among the slots
        self._step_bytes = _row_bytes(self.spec.columns)
        self._piece_bytes = _row_bytes(PIECE_COLUMNS | self.spec.final_columns)  # besides its steps
        self._chunk_bytes = max_chunk_bytes(self.spec)
        self._max_steps = (self._chunk_bytes - self._piece_bytes) // self._step_bytes  # of a piece
        self._buffered_steps = 0
        input_size = agent.slots * sum(one.size for one in agent.views.inputs.acting.values())
        self._steps_at_once = min(_VALUES_AT_ONCE // input_size + 1, 1024)

    @property
    def is_full(self) -> bool:
        """Whether a chunk's worth of steps is waiting. Memory use grows until `chunks` is called."""
        return self._buffered_steps >= self._max_steps

    def note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: object) -> None:
        """`obs` is raw, and `sent` is what the environment gets."""
        step = _without_central(obs) | {
            "slot": slots,
            UNCLIPPED_ACTION: chosen.get(UNCLIPPED_ACTION, chosen["action"]),
        }
        if self._log_prob is None:
            step |= prefixed("input", inputs)
            if EXPLORATION in chosen:
                step[f"input/{EXPLORATION}"] = chosen[EXPLORATION]
        if MASK in inputs:
            step[MASK] = inputs[MASK]
        if self.spec.action_connectors:
            step["action"] = flat_actions(sent)
        self._choices.append(step)

    def note_outcome(self, outcome: Mapping[str, Any], final_obs: Arrays | None) -> None:
        """`outcome` has a fragment's columns, and `final_obs` a row for each episode that has ended."""
        step = self._choices.popleft()
        step["ended"] = np.logical_or(outcome["terminated"], outcome["truncated"])
        step["reward"] = np.array(outcome["reward"], float)
        step |= {f"reward/{key}": outcome[name] for name, key in self._signal_keys.items()}
        if final_obs:
            finals = {f"final_{name}": one for name, one in _without_central(final_obs).items()}
            finals["terminated"] = np.array(outcome["terminated"], bool)[step["ended"]]
            for row, slot in enumerate(step["slot"][step["ended"]].tolist()):
                self._finals[slot].append(take(finals, slice(row, row + 1)))
        if (valid := outcome.get("valid", True)) is not True and not valid.all():
            step = take(step, valid)
        self._steps.append(step)
        self._buffered_steps += len(step["slot"])
        if len(self._steps) == self._steps_at_once:
            self._sort_steps()

    def abandon_episodes(self) -> None:
        """Leaves every episode unfinished, as a run that stops does. The next steps start new ones."""
        self._sort_steps()
        for slot in range(len(self._unsent)):
            self._cut_pieces(slot, None)
        self._numbers += self._lengths > 0
        self._lengths[:] = 0

    def chunks(self) -> list[Arrays]:
        """Return the steps since the last call, including unfinished episodes, in chunks of limited size."""
        self._sort_steps()
        for slot in range(len(self._unsent)):
            self._cut_pieces(slot, None)
        groups: deque[list[Arrays]] = deque()
        room = self._buffered_steps = 0
        while self._pieces:
            piece = self._pieces.popleft()
            if (size := len(piece["reward"]) * self._step_bytes + self._piece_bytes) > room:
                groups.append([])
                room = self._chunk_bytes
            groups[-1].append(piece)
            room -= size
        chunks = [_joined(groups.popleft()) for _ in range(len(groups))]  # each group is freed once joined
        return [chunk | {"seed": np.full(len(chunk["length"]), NO_SEED)} for chunk in chunks]

    def _sort_steps(self) -> None:
        noted, self._steps = [step for step in self._steps if len(step["slot"])], []
        if not noted:
            return
        steps = self._with_actions(_joined(noted))
        order = steps["slot"].argsort(kind="stable")
        slots, ended = steps["slot"][order], steps["ended"][order]
        ends = (np.flatnonzero(ended | (np.diff(slots, append=-1) != 0)) + 1).tolist()
        for start, end in itertools.pairwise([0, *ends]):
            slot, rows = slots[start], order[start:end]
            if self._numbers[slot] % self._every == 0:
                self._unsent[slot].append({name: steps[name][rows] for name in self.spec.columns})
            self._lengths[slot] += end - start
            if ended[end - 1]:
                self._cut_pieces(slot, self._finals[slot].popleft())
                self._lengths[slot] = 0
                self._numbers[slot] += 1

    def _with_actions(self, steps: Arrays) -> Arrays:
        drawn = steps[UNCLIPPED_ACTION].reshape(len(steps[UNCLIPPED_ACTION]), -1)
        values, found = self._values.from_policy(drawn), None
        if self._log_prob is None:
            distribution, _ = self._acting.retrace(section("input", steps), drawn)
            found = self._values.log_prob(distribution, values)
        fixed = np.full(len(drawn), np.nan if self._log_prob is None else self._log_prob)
        return {"action": values, "choice": values, "log_prob": fixed if found is None else found} | steps

    def _cut_pieces(self, slot: int, final: Arrays | None) -> None:
        """Without `final`, the episode is left open."""
        if not self._unsent[slot]:
            return
        steps, self._unsent[slot] = _joined(self._unsent[slot]), []
        count, most = len(steps["reward"]), self._max_steps
        for first in range(0, count, most):
            ending = final if first + most >= count else None
            fields = {
                "length": min(most, count - first),
                "id": self._first_id + self._numbers[slot] * len(self._unsent) + slot,
                "start": self._lengths[slot] - count + first,
                "terminated": False,
                "is_open": ending is None,
            }
            rows = steps if count <= most else take(steps, slice(first, first + most))
            self._pieces.append(
                rows | {name: np.array([one]) for name, one in fields.items()} | (ending or self._no_final)
            )


def flat_actions(actions: object) -> Array:
    """Flatten the output of the action connectors into rows [row, value], as `ActionValues` has them."""
    if isinstance(actions, dict | tuple):
        parts = actions.values() if isinstance(actions, dict) else actions
        return np.hstack([flat_actions(one) for one in parts])
    values = np.asarray(actions, float)
    return values.reshape(len(values), -1)


def _joined(pieces: list[Arrays]) -> Arrays:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([one[name] for one in pieces]) for name in pieces[0]}


def _row_bytes(columns: Mapping[str, ArraySpec]) -> int:
    return sum(spec.nbytes for spec in columns.values())
