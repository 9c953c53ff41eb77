"""The loop that plays a policy's episodes on a batched simulator."""

from pathlib import Path
from typing import Any

import numpy as np

from distrl.agent.loading import load_parts
from distrl.agent.recorder import flat_actions
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.window import Window
from distrl.core import heartbeat
from distrl.core.fragment import UNKNOWN_SUCCESS
from distrl.core.specs import ALL, MASK, Array, Arrays, take
from distrl.envs.batch import BatchStep, SharedBatch
from distrl.envs.batched import BatchedSimulator
from distrl.envs.results import StepError
from distrl.evaluation.recording import EvalRecording
from distrl.evaluation.result import PlayedEpisode
from distrl.evaluation.video import Camera


class _CappedBatch(SharedBatch):
    def _read(self, results: tuple[Any, ...]) -> Any:
        *_, self._last_info = converted = super()._read(results)
        return converted

    def cap(self, running: Array) -> Array | None:
        """Counts the last step as the end of the episodes that are `running` [env]. Returns their success."""
        return self._read_final_info(
            {k: one for k, one in self._last_info.items() if k != "final_info"}, running
        )


class BatchRunner:
    """Only each environment's first episode counts, since those that end soonest are the short ones."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        simulator: BatchedSimulator,
        stochastic: bool,
        seed: int,
        record: Path | None,
        camera: Camera | None,
    ) -> None:
        self._slots, self._camera = np.arange(simulator.num_envs), camera
        rng = np.random.default_rng(seed)
        self._parts, acting = load_parts(checkpoint, simulator.num_envs, rng, with_critic=bool(record))
        self._choose = acting.explore if stochastic else acting.exploit
        self._window = Window(self._parts.views, self._parts.connectors, simulator.num_envs)
        self._envs = _CappedBatch(simulator, self._parts.reader, spreads=False)
        self._recording = record and EvalRecording(checkpoint, self._parts, acting, stochastic, seed, record)

    def play(self, seeds: range, max_steps: int) -> list[PlayedEpisode]:
        """Plays an episode for each seed. A round is reset with the first of its seeds."""
        played, envs = [], len(self._slots)
        for first in range(0, len(seeds), envs):
            played += self._play_round(seeds[first : first + envs], max_steps)
            if self._recording:
                self._recording.save(seeds[first])
        return played

    def close(self) -> None:
        if self._recording:
            self._recording.close()

    def _play_round(self, seeds: range, max_steps: int) -> list[PlayedEpisode]:
        parts, window = self._parts, self._window
        for memory in (window, parts.connectors, parts.action_connectors):
            memory.clear(ALL)
        obs, mask = self._envs.reset(seeds.start)
        running = self._slots[: len(seeds)]  # the other environments step too, but do not count
        returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), int)
        successes = np.full(len(seeds), UNKNOWN_SUCCESS)
        for length in range(1, max_steps + 1):
            heartbeat.beat()
            if self._camera and running[0] == 0:
                self._camera.capture()
            self._act(obs, {} if mask is None else {MASK: mask}, running)
            self._envs.counted = np.isin(self._slots, running)
            step = self._envs.receive()
            window.note(step.outcome())
            window.advance()
            if self._recording:
                self._recording.note_outcome(*_outcome_of(step, running, length == max_steps))
            returns[running] += step.reward[running]
            lengths[running] = length
            has_ended = (step.terminated | step.truncated)[running]
            if step.success is not None:
                successes[running[has_ended]] = step.success[running[has_ended]]
            obs, mask, running = step.obs, step.mask, running[~has_ended]
            if not len(running):
                break
        if not np.isfinite(returns).all():
            raise StepError("a reward is NaN or infinite")
        is_capped = np.isin(self._slots, running)
        if len(running) and (at_cap := self._envs.cap(is_capped)) is not None:
            successes[running] = at_cap[running]
        episodes = zip(
            returns.tolist(), lengths.tolist(), is_capped.tolist(), successes.tolist(), strict=False
        )
        first, *others = (PlayedEpisode(*one[:3], one[3:], {}, {}) for one in episodes)
        # The infos are summed for the whole round.
        return [
            first._replace(info=self._envs.info.drain(), final_info=self._envs.final_info.drain()),
            *others,
        ]

    def _act(self, obs: Arrays, mask: Arrays, running: Array) -> None:
        inputs = self._window.inputs(self._parts.connectors.record(obs, ALL)) | mask
        chosen = self._choose(inputs)
        self._window.note(chosen | mask)
        sent = self._parts.action_connectors.action(chosen["action"], ALL)
        if self._recording:
            obs, inputs, chosen = (take(columns, running) for columns in (obs, inputs, chosen))
            self._recording.note_choice(running, obs, inputs, chosen, flat_actions(sent)[running])
        self._envs.send(sent)


def _outcome_of(step: BatchStep, rows: Array, is_capped: bool) -> tuple[Arrays, Arrays | None]:
    """Returns the outcome of these rows, and the last observation of each whose episode has ended."""
    outcome = take(step.outcome(), rows)
    outcome["truncated"] |= is_capped & ~outcome["terminated"]
    if not len(ended := rows[outcome["terminated"] | outcome["truncated"]]):
        return outcome, None
    led_to = {name: values.copy() for name, values in step.obs.items()}
    for name, last in (step.final_obs or {}).items():
        led_to[name][step.terminated | step.truncated] = last
    return outcome, take(led_to, ended)
