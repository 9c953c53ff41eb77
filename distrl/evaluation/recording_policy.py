"""A trained policy that writes down the episodes that it plays."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrl.agent.policy import Policy
from distrl.agent.recorder import Recorder, origin_of
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import RunError
from distrl.core.specs import Array, Arrays
from distrl.envs.masks import find_mask
from distrl.envs.results import transposed_steps
from distrl.offline.datasets.chunks import fingerprints
from distrl.offline.datasets.recording import RecordingWriter

log = logging.getLogger(__name__)

_ONLY_SLOT = np.zeros(1, np.int64)


class RecordingPolicy(Policy):
    """Tell it what each action led to with `note_steps`, and call `save` after each episode."""

    def __init__(
        self, checkpoint: Checkpoint, stochastic: bool, seed: int, path: Path, searches: bool
    ) -> None:
        super().__init__(checkpoint, stochastic, seed, env_may_differ=False)
        log_prob: float | None = math.nan if checkpoint.spaces.layout.continuous else 0.0
        if stochastic:
            log_prob = math.nan if searches else None  # a search that explores has no known odds
        self._recorder = Recorder(checkpoint.config, checkpoint.spaces, self._parts, self._acting, log_prob)
        self._file = RecordingWriter(path, self._recorder.spec, origin_of(checkpoint.config))
        self._known = {one for chunk in self._file.chunks() for one in fingerprints(chunk)}
        self._written = self._repeated = 0

    def note_steps(self, steps: Sequence[Any], is_capped: bool) -> None:
        """`steps` are what the environment returned, for each agent that acted."""
        reader = self._parts.reader
        observations, reward, terminated, truncated, infos = transposed_steps(steps)
        truncated = truncated | is_capped
        last = [observations[index] for index in np.flatnonzero(terminated | truncated).tolist()]
        outcome = {"reward": reward, "terminated": terminated, "truncated": truncated}
        finals = reader.observations.after_step(last, terminated[terminated | truncated]) if last else None
        self._recorder.note_outcome(outcome | reader.listed_signals(infos), finals)

    def save(self, seed: int) -> None:
        """The same episode twice would narrow the intervals and add nothing."""
        for chunk in self._recorder.chunks(seed):
            is_new = np.array([one not in self._known for one in fingerprints(chunk)])
            try:
                if is_new.any():
                    self._file.append(self._recorder.spec.only(chunk, is_new))
            except OSError as error:
                raise RunError(
                    f"Cannot write {self._file.path}: {error.strerror}. It holds the episodes so far."
                ) from None
            self._written, self._repeated = self._written + is_new.sum(), self._repeated + (~is_new).sum()

    def close(self) -> None:
        super().close()
        self._file.close()
        log.info(
            "%s %d episodes to %s.", "Added" if self._known else "Recorded", self._written, self._file.path
        )
        if self._repeated:
            log.warning("%d episodes were already there, and are not added. Vary --seed.", self._repeated)
        if not self._is_stochastic:
            log.warning(
                "Noise-free episodes say little about other policies. To judge those, add --stochastic."
            )

    def _note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: Any) -> None:
        self._recorder.note_choice(slots, obs, inputs, chosen, sent)

    def _note_advice(
        self, env: Any, observation: Any, info: Mapping[str, Any], action: Array, sent: Any
    ) -> None:
        reader = self._parts.reader
        given = find_mask("method", env, None, None) if reader.mask_source == "method" else None
        obs, mask = reader.observations.listed([observation]), self._mask([observation], [info], [given])
        self._recorder.note_choice(_ONLY_SLOT, obs, mask, {"action": action}, sent)
