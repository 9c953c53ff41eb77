"""Writes the episodes of an evaluation to a recording, for `distrl eval --record`."""

import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from distrl.agent.recorder import CHUNK_BYTES, EpisodeRecorder, origin_of
from distrl.agent.spec import AgentSpec
from distrl.checkpoint.file import Checkpoint
from distrl.core.errors import RunError
from distrl.core.interfaces import ActingProtocol
from distrl.core.specs import Array, Arrays
from distrl.datasets.chunks import fingerprints
from distrl.datasets.recording import RecordingWriter

log = logging.getLogger(__name__)


class EvalRecording:
    """Note each step as for an `EpisodeRecorder`, and call `save` when the episodes of a reset have ended."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        parts: AgentSpec,
        acting: ActingProtocol,
        stochastic: bool,
        seed: int,
        path: Path,
        searches: bool = False,
    ) -> None:
        self._is_stochastic = stochastic
        log_prob: float | None = math.nan if checkpoint.spaces.layout.continuous else 0.0
        if stochastic:
            log_prob = math.nan if searches else None  # a search that explores has no known probabilities
        self._recorder = EpisodeRecorder(
            checkpoint.config, checkpoint.spaces, parts, acting, log_prob, seed=seed
        )
        self._file = RecordingWriter(path, self._recorder.spec, origin_of(checkpoint.config))
        self._known = {one for _, one in fingerprints(self._file.chunks())}
        # Only an episode's end shows whether it is new. Until then a long one waits in a temporary file.
        self._waiting = tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=str(path.absolute().parent))  # noqa: SIM115
        self._waiting_sizes: list[int] = []
        self._written = self._repeated = 0

    def note_choice(self, slots: Array, obs: Arrays, inputs: Arrays, chosen: Arrays, sent: Any) -> None:
        self._recorder.note_choice(slots, obs, inputs, chosen, sent)

    def note_outcome(self, outcome: Mapping[str, Any], final_obs: Arrays | None) -> None:
        self._recorder.note_outcome(outcome, final_obs)
        if self._recorder.is_full:
            self._spool()

    def save(self, seed: int) -> None:
        """Appends the finished episodes. A repeat is skipped, as it would falsely narrow intervals."""
        self._spool()
        with self._write_errors():
            ended = dict(fingerprints(self._waiting_chunks(seed)))
            repeated = [number for number, one in ended.items() if one in self._known]
            for chunk in self._waiting_chunks(seed):
                if (is_new := ~np.isin(chunk["id"], repeated)).any():
                    self._file.append(self._recorder.spec.select(chunk, is_new))
            self._waiting.seek(0)
        self._waiting_sizes.clear()
        self._written += len(ended) - len(repeated)
        self._repeated += len(repeated)
        if self._file.lost_bytes:
            raise RunError(f"Something else has cut episodes off {self._file.path}. Record them again.")

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):  # closing flushes data that is no longer needed
            self._waiting.close()
        log.info(
            "%s %d episodes to %s.", "Added" if self._known else "Recorded", self._written, self._file.path
        )
        if self._repeated:
            log.warning("%d episodes were already there, and are not added. Vary --seed.", self._repeated)
        if not self._is_stochastic:
            log.warning(
                "Noise-free episodes say little about other policies. For `distrl ope`, add --stochastic."
            )

    def _spool(self) -> None:
        with self._write_errors():
            for chunk in self._recorder.chunks():
                self._waiting_sizes.append(self._waiting.write(safetensors.numpy.save(chunk)))

    def _waiting_chunks(self, seed: int) -> Iterator[Arrays]:
        self._waiting.seek(0)
        for size in self._waiting_sizes:
            chunk = safetensors.numpy.load(self._waiting.read(size))
            yield chunk | {"seed": np.full_like(chunk["seed"], seed)}

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {self._file.path}: {error.strerror}. It holds the episodes so far."
            ) from None
