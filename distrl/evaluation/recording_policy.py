"""A trained policy that records the episodes that it plays, for `distrl eval --record`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.checkpoint.file import Checkpoint
from distrl.core.specs import Array, Arrays
from distrl.envs.masks import find_mask
from distrl.envs.results import transposed_steps
from distrl.evaluation.evaluated_policy import EvaluatedPolicy
from distrl.evaluation.recording import EvalRecording

_ONLY_SLOT = np.zeros(1, np.int64)


class RecordingPolicy(EvaluatedPolicy):
    """Tell it what each action led to with `note_steps`, and call `save` after each episode."""

    _reads_critic_keys = True

    def __init__(
        self, checkpoint: Checkpoint, stochastic: bool, seed: int, path: Path, searches: bool
    ) -> None:
        super().__init__(checkpoint, stochastic, seed)
        self._recording = EvalRecording(
            checkpoint, self._parts, self._acting, stochastic, seed, path, searches
        )

    def note_steps(self, steps: Sequence[Any], is_capped: bool) -> None:
        """`steps` are what the environment returned, for each agent that acted."""
        reader = self._parts.reader
        observations, reward, terminated, truncated, infos = transposed_steps(steps)
        truncated = truncated | is_capped
        last = [observations[index] for index in np.flatnonzero(terminated | truncated).tolist()]
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        finals = reader.observations.after_step(last, terminated[terminated | truncated]) if last else None
        self._recording.note_outcome(outcome | reader.listed_signals(infos), finals)

    def save(self, seed: int) -> None:
        self._recording.save(seed)

    def close(self) -> None:
        super().close()
        self._recording.close()

    def _note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: Any) -> None:
        self._recording.note_choice(slots, obs, inputs, chosen, sent)

    def _note_search(
        self, env: Any, observation: Any, info: Mapping[str, Any], action: Array, sent: Any
    ) -> None:
        reader = self._parts.reader
        given = find_mask("method", env, None, None) if reader.mask_source == "method" else None
        obs, mask = reader.observations.listed([observation]), self._mask([observation], [info], [given])
        self._recording.note_choice(_ONLY_SLOT, obs, mask, {"action": action}, sent)
