"""The CSV file of `distrl ope --per-episode`."""

import csv
import math
from pathlib import Path
from typing import Any

from distrl.core.errors import InputError
from distrl.ope.estimation import OPEResult


def require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"--per-episode would overwrite {path}. Choose another name.")
    if not path.parent.is_dir():
        raise InputError(f"--per-episode is {path}, but there is no directory {path.parent}. Make it first.")


def write_episodes(path: Path, judgements: list[OPEResult]) -> None:
    names = list(dict.fromkeys(name for one in judgements for name in one.episodes))
    try:
        with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
            writer = csv.writer(file)
            writer.writerow(["policy", *names])
            for one in judgements:
                blank = [math.nan] * one.summary["episodes"]
                for row in zip(*(one.episodes.get(name, blank) for name in names), strict=True):
                    writer.writerow(map(_cell, (one.summary["policy"], *row)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a spreadsheet must not take it for a formula
        return f"'{value}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if math.isnan(value) else value
