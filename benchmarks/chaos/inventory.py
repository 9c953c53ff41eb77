"""What a run's directory holds in whole form, in units that a fault on its files must not cost."""

import contextlib
import io
import json
import math
import zlib
from collections.abc import Hashable
from pathlib import Path

import safetensors.numpy

from distrl.datasets.frames import find_frames

Inventory = dict[str, set[Hashable]]  # by kind. Of what is always being replaced, only the number counts

BEST, CONFIG, METRICS, RECORDING = (
    "checkpoints/best.safetensors",
    "config.yaml",
    "metrics.jsonl",
    "episodes.distrl",
)


def take(run_dir: Path, most_replay_rows: float = math.inf, last_step: float = math.inf) -> Inventory:
    """Rows of metrics count up to `last_step`."""
    replay_rows = sum(_arrays(path).get("row", 0) for path in run_dir.glob("replay/block-*"))
    return {
        "checkpoints": set(range(min(len(list(run_dir.glob("checkpoints/step-*"))), 2))),
        "best policies": {BEST} if _arrays(run_dir / BEST) else set(),
        "configs": {CONFIG} if _read(run_dir / CONFIG) else set(),
        "rows of replay": set(range(int(min(replay_rows, most_replay_rows)))),
        "rows of metrics": {row for row in _read(run_dir / METRICS).split(b"\n") if _step(row) <= last_step},
        "recorded chunks": _frames(_read(run_dir / RECORDING)),
    }


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _arrays(path: Path) -> dict[str, int]:
    """Their lengths."""
    try:
        return {
            name: len(one) if one.ndim else 1 for name, one in safetensors.numpy.load(_read(path)).items()
        }
    except safetensors.SafetensorError:
        return {}


def _step(row: bytes) -> float:
    try:
        return float(json.loads(row)["env_steps"])
    except ValueError:
        return math.nan


def _frames(data: bytes) -> set[Hashable]:
    found: set[Hashable] = set()
    with contextlib.suppress(ValueError):
        for frame in find_frames(io.BytesIO(data)):
            if zlib.crc32(data[frame.start : frame.end]) == frame.crc:
                found.add(frame)
    return found
