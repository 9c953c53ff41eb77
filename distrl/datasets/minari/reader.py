"""From a Minari dataset's files to its episodes."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK, Arrays
from distrl.datasets.episodes import Episodes
from distrl.datasets.minari.episode import INFOS, EpisodeReader
from distrl.datasets.minari.location import data_directory, datasets_root
from distrl.datasets.minari.metadata import Metadata, read_metadata
from distrl.datasets.minari.storage import stored_episodes
from distrl.datasets.precision import narrowed
from distrl.datasets.requirements import first_line, report_skipped, require_within_limits

log = logging.getLogger(__name__)

# What json, Gymnasium, h5py, Arrow and Pillow raise over files that are not as Minari writes them.
_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    AssertionError,
    RuntimeError,
    OverflowError,
)


def read_minari(
    name: str, columns: Mapping[str, str], skip_unfinished: bool, advance: Callable[[float], None]
) -> Episodes:
    """`columns` maps INFOS to other keys of the infos. `advance` is told the share that has been read."""
    try:
        directory = data_directory(name)
        if directory is None:
            raise InputError(
                f"there is no such Minari dataset, here or in {datasets_root()}. Give its directory, or "
                "fetch it with `minari download`."
            )
        metadata = read_metadata(directory)
        stored = _read(name, directory, metadata, columns, advance)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except ImportError:
        raise InputError(f"{name} needs the minari extra. Run `pip install 'minari[hdf5,arrow]'`.") from None
    except _DAMAGE as error:
        problem = first_line(f"{type(error).__name__}: {error}")
        raise InputError(
            f"{name} is not a whole Minari dataset ({problem}). Save or fetch it again."
        ) from None
    if skip_unfinished:
        unfinished = [
            index for index, one in stored.items() if not (one["terminated"][-1] or one["truncated"][-1])
        ]
        report_skipped(name, unfinished, len(stored))
        for index in unfinished:
            del stored[index]
    return _joined(name, stored, metadata.spaces)


def _read(
    name: str,
    directory: Path,
    metadata: Metadata,
    columns: Mapping[str, str],
    advance: Callable[[float], None],
) -> dict[int, Arrays]:
    for field in columns.keys() - INFOS:
        raise InputError(f"--column {field} is for tables. In a Minari dataset, map {' or '.join(INFOS)}.")
    infos = {field: columns.get(field, field) for field in INFOS if columns.get(field, "").lower() != "none"}
    reader = EpisodeReader(metadata.spaces, infos)
    require_within_limits(metadata.steps, metadata.steps * reader.step_bytes)
    stored: dict[int, Arrays] = {}
    steps = size = 0
    for index, fetch in enumerate(stored_episodes(directory, metadata.data_format, metadata.episodes)):
        try:
            stored[index] = arrays = reader.read(fetch)
            for field, key in infos.items():
                _require_alike(field, key, arrays, stored[0], field in columns)
        except InputError as error:
            raise InputError(f"episode '{index}': {error}") from None
        steps, size = steps + len(arrays["reward"]), size + sum(array.nbytes for array in arrays.values())
        require_within_limits(steps, size)
        advance((index + 1) / metadata.episodes)
    if not stored:
        raise InputError("it has no episodes. Record some.")
    if reader.has_met_jpeg:
        log.warning("%s stores its images as JPEG, so they differ a little from those that were seen.", name)
    return stored


def _require_alike(field: str, key: str, arrays: Arrays, first: Arrays, is_named: bool) -> None:
    if is_named and field not in arrays:
        raise InputError(f"its infos have no {key!r}. Name another key with --column {field}=KEY.")
    shapes = [one[field].shape[1:] if field in one else None for one in (arrays, first)]
    if shapes[0] != shapes[1]:
        raise InputError(
            f"its infos and the first episode's differ in having {key!r}, or in its shape. Record it alike "
            f"in all, or give --column {field}=none."
        )


def _joined(name: str, stored: dict[int, Arrays], spaces: Spaces) -> Episodes:
    lengths = np.array([len(one["reward"]) for one in stored.values()], np.int64)
    fields = list(next(iter(stored.values())))
    table = {field: np.concatenate([one.pop(field) for one in stored.values()]) for field in fields}
    last = np.cumsum(lengths) - 1
    is_cut = ~table["terminated"][last]
    is_open = is_cut & ~table["truncated"][last]
    obs = {
        part: narrowed(table[part]) if column.dtype == "float32" else table[part]
        for part, column in spaces.columns().items()
    }
    episodes = Episodes(
        name,
        list(stored),
        lengths,
        is_cut,
        obs,
        table["action"],
        table["reward"],
        spaces=spaces,
        is_open=is_open,
    )
    fix = "Correct the dataset, or remove the episode."
    is_early = (table["terminated"] | table["truncated"]) & ~episodes.is_last
    episodes.refuse(is_early, "an episode goes on after its end", "Split it there.")
    for field in (*obs, "action", "reward"):
        if table[field].dtype.kind == "f":
            episodes.refuse(~np.isfinite(table[field]), f"{field} is NaN or infinite", fix)
    if (mask := table.get(MASK)) is not None:
        episodes.refuse((mask != 0) & (mask != 1), f"{MASK} holds other values than 0 and 1", fix)
        episodes = replace(episodes, mask=mask.astype(bool))
    if (probability := table.get("action_prob")) is not None:
        is_right = np.isfinite(probability) & (probability > 0)
        fix = "Give the action's probability, not its logarithm, in the info that its step returns."
        episodes.refuse(~is_right, "action_prob is not a finite number above 0", fix)
        episodes = replace(episodes, log_prob=np.log(probability.astype(np.float64)))
    return episodes
