"""Steps environments with a policy, and writes down what happened as fragments."""

import math

import numpy as np

from distrl.actor.buffer import RolloutBuffer
from distrl.actor.device import acting_device
from distrl.agent.recorder import Recorder
from distrl.agent.search.lookahead import Lookahead
from distrl.agent.search.self_play import SelfPlay
from distrl.agent.spec import AgentSpec
from distrl.config.schema import Config
from distrl.connectors.window import Window
from distrl.core.distribution import DRAW
from distrl.core.errors import RunError
from distrl.core.faults import blame_environment
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Searching
from distrl.core.parameters import Parameters
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK
from distrl.envs.agents import AgentBatch
from distrl.envs.batch import EnvBatch, LoopBatch, Step, VectorBatch
from distrl.envs.restoring.snapshots import Snapshots
from distrl.envs.source import EnvSource
from distrl.telemetry.stopwatch import Stopwatch


class Rollout:
    """Episodes run on from one fragment into the next. Charges the phases `policy` and `env`."""

    def __init__(
        self, config: Config, spaces: Spaces, first_seed: int, stopwatch: Stopwatch, place: float = 0.0
    ) -> None:
        self._name = config.env
        self._parts = parts = AgentSpec(config, spaces, acting_device=acting_device(config, spaces))
        self._buffer = RolloutBuffer(parts.fragment_spec)
        self._window = Window(parts.views, parts.connectors, parts.slots)
        self._remembers = parts.remembers(self._window)
        # The second number keeps this stream apart from that of the environment with the same seed.
        self._acting = parts.algorithm.acting(np.random.default_rng([first_seed, 1]), place)
        self._stopwatch = stopwatch
        self._version = -1
        batch_type = AgentBatch if spaces.agents else VectorBatch if config.vectorize else LoopBatch
        with blame_environment(self._name):
            source = EnvSource(config.env, config.env_args)
            self.envs: EnvBatch = batch_type(source, config.envs_per_actor, parts.reader)
            if not spaces.fit(self.envs.spaces):
                raise RunError(
                    f"The environment '{self._name}' has other spaces here ({self.envs.spaces}) than at the "
                    f"learner ({spaces}). Install the same version of it on both."
                )
            self._obs, self._mask = self.envs.reset(first_seed)
        self._self_play: SelfPlay | None = None
        if isinstance(self._acting, Searching):
            assert isinstance(self.envs, LoopBatch), "the config of a search never vectorizes"
            lookahead = Lookahead(
                parts, Snapshots(source.single), self.envs.singles[0], np.random.default_rng([first_seed, 2])
            )
            self._self_play = SelfPlay(self._acting, lookahead, self.envs.singles)
        self.recorder: Recorder | None = None
        if config.record:
            log_prob = math.nan if self._self_play else None  # a search that explores has no known odds
            self.recorder = Recorder(config, spaces, parts, self._acting, log_prob, config.record_every)
        self._slots, self._raw_obs = np.arange(parts.slots), self._obs

    def load(self, parameters: Parameters) -> None:
        if parameters.version != self._version:
            self._acting.load(parameters.weights.named())
            self._parts.load_statistics(parameters.statistics)
            if self._version < 0:  # only now do the connectors have the learner's state
                self._obs = self._parts.connectors.record(self._obs)
            self._version = parameters.version

    def collect(self) -> Fragment:
        with blame_environment(self._name):
            self._fill()
            return Fragment(self._version, self._buffer.cut())

    def close(self) -> None:
        with blame_environment(self._name):
            self.envs.close()
            if self._self_play:
                self._self_play.close()

    def _fill(self) -> None:
        tape, connectors, lap = self._buffer, self._parts.connectors, self._stopwatch.lap
        explore, recorder = (self._self_play or self._acting).explore, self.recorder
        rows = tape.wind(self._obs)
        for row in rows:
            mask = {} if self._mask is None else {MASK: self._mask}
            inputs = self._window.inputs(self._obs) | mask
            chosen = explore(inputs)
            actions = self._parts.action_connectors.action(chosen["action"])
            if recorder:
                recorder.note_choice(self._slots, self._raw_obs, inputs, chosen, actions)
            chosen.pop(DRAW, None)
            tape.write(row, self._obs | mask | chosen)
            lap("policy")
            step = self.envs.step(actions)
            tape.write(row, outcome := step.outcome())
            if recorder:
                recorder.note_outcome(outcome, step.final_obs)
                self._raw_obs = step.obs
            if self._self_play:
                self._self_play.note(step)
            if step.final_obs is not None:
                ended = np.logical_or(step.terminated, step.truncated).nonzero()[0]
                tape.note_ends(row, connectors.record(step.final_obs, ended))
            if self._remembers:
                self._move_on(row, step)
            self._obs, self._mask = connectors.record(step.obs), step.mask
            lap("env")
        tape.write(rows.stop, self._obs)

    def _move_on(self, row: int, step: Step) -> None:
        self._window.note({name: self._buffer.arrays[name][row] for name in self._window.noted})
        self._window.advance()
        (over,) = (np.logical_or(step.terminated, step.truncated) | np.logical_not(step.valid)).nonzero()
        if len(over):
            for part in (self._window, self._parts.connectors, self._parts.action_connectors):
                part.clear(over)
