"""Rows of figures, written to files."""

import errno
import json
import os
from pathlib import Path
from typing import Protocol

from distrl.telemetry.catalog import Figures

ROW_FORMAT = 1


class RowLog(Protocol):
    def write(self, row: Figures) -> None: ...

    def close(self) -> None: ...


class JsonLines:
    """Drops the rows after `resume_step`: they describe work that a crash has lost."""

    def __init__(self, path: Path, resume_step: int) -> None:
        self._file = path.open("a+b", buffering=0)
        kept = 0
        with path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") or _is_after(line, resume_step):
                    break
                kept += len(line)
        self._file.truncate(kept)

    def write(self, row: Figures) -> None:
        line = json.dumps({"format": ROW_FORMAT, **row}).encode() + b"\n"
        if (written := self._file.write(line)) < len(line):
            self._file.truncate(self._file.tell() - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def close(self) -> None:
        self._file.close()


def _is_after(line: bytes, step: int) -> bool:
    try:
        return bool(json.loads(line)["env_steps"] > step)
    except (ValueError, KeyError, TypeError):
        return False


class TensorBoard:
    def __init__(self, directory: Path, resume_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(directory), purge_step=resume_step + 1, flush_secs=10)

    def write(self, row: Figures) -> None:
        for name, value in row.items():
            if value is not None:
                self._writer.add_scalar(name, value, row["env_steps"])

    def close(self) -> None:
        self._writer.close()
