"""Reads and writes a checkpoint as one safetensors file, with a checksum. Nothing is pickled."""

import contextlib
import json
import re
import stat
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from distrl.checkpoint.atomic import writing_atomically
from distrl.checkpoint.layout import CHECKPOINTS
from distrl.checkpoint.progress import Format4Episodes, Progress
from distrl.config.policies import PolicySpec, policy_specs
from distrl.config.schema import Config
from distrl.config.sources import UserConfig
from distrl.config.validation import validate
from distrl.core.errors import InputError, RunError, suggest
from distrl.core.parameters import prefixed, section
from distrl.core.printing import printable
from distrl.core.spaces import Spaces, require_coherent
from distrl.core.specs import Arrays, Columns
from distrl.core.trust import mark_run_opened
from distrl.networks.shapes import dense_weights

FORMAT_VERSION, _OLDEST_FORMAT = 9, 4
POOL = "pool"  # the prefix of the past versions of self-play, among the keys of `learning`
SECTIONS = ("policy", "statistics", "learning", "critic")
# What differs between the learner ranks' shares of a replay, among the keys of `learning`.
_SHARE_KEYS, _OTHER_RANKS = ("counts", "priorities"), "ranks/"

_SLACK, _HARMLESS_WEIGHTS = 16, 1 << 22  # `dense_weights` is an estimate; loading checks each shape
_MAX_PENDING_UPDATES = 1e9
_LOADING_ERRORS = (InputError, LookupError, AttributeError, ArithmeticError, MemoryError, RuntimeError)

_FORMAT_4_VARIANCES = re.compile(
    r"(statistics/normalize(#\d+)?|learning/returns|learning/connectors/rnd(#\d+)?/(inputs|errors))/variance"
)
_FORMAT_4_EPSILON = 1e-8
DAMAGE = (SafetensorError, ValueError, KeyError, TypeError, RecursionError)  # what a damaged file raises
_PLAIN_NUMBERS = re.compile(r"BOOL|[IU](8|16|32|64)|F(16|32|64)")


class DamagedCheckpoint(InputError):
    """The file is cut short, altered, or not a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    spaces: Spaces
    progress: Progress
    policy: Arrays  # what the acting half loads
    statistics: Arrays  # the connectors' state
    learning: Arrays  # the learning half's state; empty in a checkpoint that is only for acting
    path: Path | None = field(default=None, compare=False)  # where it was read from
    critic: Arrays = field(default_factory=dict)  # without `learning`, the part of it that gives values
    policy_name: str = field(default="", kw_only=True)  # if it is one of several policies of its run

    def part(self, policy: PolicySpec) -> "Checkpoint":
        """One of the run's policies, as if it had been trained alone."""
        if not policy.prefix:
            return self
        own = {name: policy.own_arrays(getattr(self, name)) for name in SECTIONS}
        return Checkpoint(
            policy.config, policy.spaces, self.progress, path=self.path, policy_name=policy.name, **own
        )

    def with_parts(self, policies: Sequence[PolicySpec], parts: Mapping[str, "Checkpoint"]) -> "Checkpoint":
        """The inverse of `part`. It has the arrays of `parts`, by policy, in place of its own."""
        prefixes = {one.name: one.prefix for one in policies}
        arrays: dict[str, Any] = {
            name: {
                prefixes[own] + key: one
                for own, part in parts.items()
                for key, one in getattr(part, name).items()
            }
            for name in SECTIONS
        }
        return replace(self, **arrays)

    def without_pool(self) -> "Checkpoint":
        learning = {name: one for name, one in self.learning.items() if not name.startswith(f"{POOL}/")}
        return replace(self, learning=learning)

    def of_policy(self, name: str | None) -> "Checkpoint":
        """The `part` that a user names. A run with one policy needs no name."""
        policies = {
            one.name: one for one in policy_specs(self.config, self.spaces) if not one.settings.script
        }
        if name is None and len(self.config.policies) < 2:
            return self
        if name not in policies or not name:
            known = f"Choose one of {', '.join(policies)}, with --policy or load_policy(run, policy=NAME)."
            known = known if any(policies) else "It has only one, so name none."
            problem = "has several policies" if name is None else f"has no network for a policy {name!r:.80}"
            raise InputError(f"{self.path or 'The run'} {problem}.{suggest(str(name), policies)} {known}")
        return self.part(policies[name])

    def write(self, path: Path) -> None:
        arrays: Arrays = {}
        for name in SECTIONS:
            arrays |= prefixed(name, getattr(self, name))
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise RunError(f"'{name}' holds NaN or infinity, so {path.name} was not written.")
        parts = {"spaces": self.spaces.model_dump(), "progress": self.progress.model_dump()}
        write_arrays(path, FORMAT_VERSION, arrays, json.dumps({"config": self.config.plain(), **parts}))

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        if path.absolute().parent.name == CHECKPOINTS:
            mark_run_opened(path.absolute().parents[1])
        try:
            arrays, text, version = read_arrays(path, "checkpoint", FORMAT_VERSION)
            if version < _OLDEST_FORMAT:
                raise InputError(
                    f"{path} has checkpoint format {version}, and this distrl reads formats {_OLDEST_FORMAT} "
                    f"to {FORMAT_VERSION}. Train the policy again, in another run_dir."
                )
            run = json.loads(text)
            config = validate(UserConfig(dict(run["config"]), str(path)))
            spaces = Spaces.model_validate(run["spaces"])
            progress = dict(run["progress"])
            if version == 4:
                arrays = _arrays_from_format_4(arrays, config, spaces)
                progress = Format4Episodes.model_validate(progress).means() | progress
            sections: dict[str, Any] = {name: section(name, arrays) for name in SECTIONS}
            checkpoint = Checkpoint(config, spaces, Progress.model_validate(progress), **sections, path=path)
            checkpoint._check()
            return checkpoint
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        except DAMAGE as error:
            raise _damaged(path, error) from None

    @contextlib.contextmanager
    def as_file_error(self) -> Iterator[None]:
        """Names this file in any error from loading its arrays into the networks and connectors."""
        try:
            yield
        except (*DAMAGE, *_LOADING_ERRORS) as error:
            if self.path is None:
                raise
            if isinstance(error, InputError):  # such as a connector that cannot be imported here
                raise InputError(f"{self.path}: {_printable(str(error))}") from None
            raise _damaged(self.path, error) from None

    def require_weights(self, inputs: Columns) -> None:
        """Refuses a config whose network for these inputs would need far more weights than the file has."""
        is_built_in = ":" not in self.config.algorithm  # another may make a network of any size
        asked = max(dense_weights(self.config.network, inputs, 1), self.spaces.layout.size)
        stored = sum(array.size for array in self.policy.values())
        if is_built_in and asked > _SLACK * stored + _HARMLESS_WEIGHTS:
            raise ValueError("it has too few weights for its network and spaces")

    def _check(self) -> None:
        """Refuses absurd contents. A checksum shows only that the file is as its writer left it."""
        require_coherent(self.spaces)
        if len((config := self.config).policies) > 1:
            for policy in policy_specs(config, self.spaces):
                if not policy.settings.script:
                    self.part(policy)._check()
            return
        columns = self.spaces.without(config.critic_keys).columns(without_mask=True)
        is_plain = config.network.encoder == "none" and not (config.connectors or config.views)
        self.require_weights(columns if is_plain else {})
        if ":" not in config.algorithm and "counts" in self.learning:  # a built-in algorithm with a replay
            counts = np.array([share["counts"] for share in share_states(self.learning)])
            pending = self.learning["shares"].ravel()[:1]
            if counts.dtype.kind != "i" or (counts < 0).any() or (pending > _MAX_PENDING_UPDATES).any():
                raise ValueError("its replay's counts are not those of any run")


def share_states(learning: Arrays) -> list[Arrays]:
    """The position and priorities of each rank's share of the replay."""
    shares = [{name: learning[name] for name in _SHARE_KEYS if name in learning}]
    while share := section(f"{_OTHER_RANKS}{len(shares)}", learning):
        shares.append(share)
    return shares


def with_shares(learning: Arrays, shares: Sequence[Arrays]) -> Arrays:
    """`learning`, with these `share_states` in place of its own."""
    changed = {name: one for name, one in learning.items() if not name.startswith(_OTHER_RANKS)} | shares[0]
    for rank, share in enumerate(shares[1:], 1):
        changed |= prefixed(f"{_OTHER_RANKS}{rank}", share)
    return changed


def _arrays_from_format_4(arrays: Arrays, config: Config, spaces: Spaces) -> Arrays:
    """Format 4 added an epsilon to a variance at each use, and its PPO had outputs that predict the mask."""
    converted = dict(arrays)
    predicts_mask = config.algorithm == "ppo" and config.action_mask in ("info", "method")
    last_layer = f"policy.layers.{len(config.network.hidden)}."
    for name, array in arrays.items():
        if _FORMAT_4_VARIANCES.fullmatch(name):
            converted[name] = array + _FORMAT_4_EPSILON
        elif predicts_mask and name.rpartition("/")[2].startswith(last_layer) and array.ndim:
            converted[name] = array[: spaces.layout.size]
    return converted


def _damaged(path: Path, error: Exception) -> DamagedCheckpoint:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        reason = f"{'.'.join(map(str, (error.title.lower(), *problem['loc'])))}: {problem['msg']}"
    return DamagedCheckpoint(f"{path} is damaged or is not a distrl checkpoint ({_printable(reason[:200])}).")


def _printable(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def write_arrays(path: Path, version: int, arrays: Arrays, run: str = "") -> None:
    """Does not use the library's writers, which copy everything twice under the GIL or hide a full disk."""
    metadata = {"format": str(version), "crc32": _checksum(run, arrays)} | ({"run": run} if run else {})
    header: dict[str, object] = {"__metadata__": metadata}
    ordered, end = sorted(arrays.items(), key=lambda one: -one[1].itemsize), 0  # so that each is aligned
    for name, array in ordered:
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        start, end = end, end + array.nbytes
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with writing_atomically(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.ravel().view(np.uint8).data for _, array in ordered)


def read_arrays(path: Path, kind: str, newest_version: int) -> tuple[Arrays, str, int]:
    """Returns the arrays, the JSON about the run, and the format's version. `kind` is for messages."""
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")
    with safe_open(path, "numpy") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if not re.fullmatch(r"[1-9][0-9]{0,5}", metadata.get("format", "")):
            raise ValueError("it has no format version")
        if int(metadata["format"]) > newest_version:
            raise InputError(
                f"{path} has {kind} format {metadata['format']}, and this distrl reads up to "
                f"{newest_version}. Upgrade distrl."
            )
        for name in names:
            if not _PLAIN_NUMBERS.fullmatch(dtype := file.get_slice(name).get_dtype()):
                raise ValueError(f"{name!r} has the type {dtype}")
        arrays = {name: file.get_tensor(name) for name in names}
    run = metadata.get("run", "")
    if _checksum(run, arrays) != metadata.get("crc32"):
        raise ValueError("its checksum is wrong")
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name!r} holds NaN or infinity")
    return arrays, run, int(metadata["format"])


def _checksum(run: str, arrays: Arrays) -> str:
    crc = zlib.crc32(run.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}{array.dtype.str}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().view(np.uint8).data, crc)
    return f"{crc:08x}"
