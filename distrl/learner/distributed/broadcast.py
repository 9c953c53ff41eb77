"""What rank 0 tells the other learner ranks at the start: the config, the checkpoint and the replay."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distrl.checkpoint.file import SECTIONS, Checkpoint
from distrl.checkpoint.progress import Progress
from distrl.config.schema import Config, experiment_keys
from distrl.config.sources import UserConfig, flattened
from distrl.config.validation import validate
from distrl.core.errors import InputError
from distrl.core.parameters import prefixed, section
from distrl.core.ranks import Ranks
from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays
from distrl.transport.wire import PROTOCOL_VERSION

# What each rank sets for itself. Every other key is rank 0's.
_OWN_KEYS = (
    *("device", "learner_threads", "compile", "listen", "keys", "insecure"),
    *("metrics_host", "metrics_port", "actor_metrics_port"),
    # Rank 0 has shown no keys, and this rank's actors would run whatever these name.
    *("env", "env_args", "algorithm", "eval_opponent"),
)


def require_supported(config: Config) -> None:
    for key in ("deterministic", "record"):
        if getattr(config, key):
            raise InputError(f"{key} needs a single learner. Remove it, or start one rank.")


def require_same_experiment(ranks: Ranks, given: UserConfig, spaces: Spaces) -> None:
    if ranks.size == 1:
        return
    own = {
        **experiment_keys(flattened(given.keys)),
        "distrl's protocol": PROTOCOL_VERSION,
        "the environment's spaces": str(spaces),
    }
    first, *others = (json.loads(one["json"].tobytes()) for one in ranks.gather({"json": _as_json(own)}))
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise InputError(
                    f"The learner ranks differ in {key}: {first.get(key, 'not set')} on rank 0, "
                    f"{other.get(key, 'not set')} on rank {rank}. Start all with the same command."
                )


def brief(
    ranks: Ranks, config: Config, spaces: Spaces, stored: Checkpoint | None
) -> tuple[Config, Spaces, Checkpoint | None]:
    """Rank 0's config with this rank's own keys, and rank 0's spaces and checkpoint."""
    if ranks.size == 1:
        return config, spaces, stored

    def pack() -> Arrays:
        arrays = {
            "json": _as_json([config.plain(), spaces.model_dump(), stored and stored.progress.model_dump()])
        }
        for name in SECTIONS if stored else ():
            arrays |= prefixed(name, getattr(stored, name))
        return arrays

    arrays = ranks.from_first(pack)
    if not ranks.rank:
        return config, spaces, stored
    keys, described, progress = json.loads(arrays["json"].tobytes())
    keys |= {key: value for key, value in config.plain().items() if key in _OWN_KEYS}
    config = validate(UserConfig(keys, "Rank 0's config"))
    require_supported(config)
    spaces, sections = Spaces.model_validate(described), {name: section(name, arrays) for name in SECTIONS}
    if progress is None:
        return config, spaces, None
    return (
        config,
        spaces,
        Checkpoint(config, spaces, Progress.model_validate(progress), **sections, path=None),
    )


def relayed(ranks: Ranks, blocks: Iterable[Arrays]) -> Iterator[Arrays]:
    """Rank 0's blocks, one at a time. The other ranks' `blocks` are not read."""
    rest = iter(blocks)
    while block := ranks.from_first(lambda: next(rest, {})):
        yield block


def _as_json(value: Any) -> Array:
    return np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
