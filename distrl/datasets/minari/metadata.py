"""A dataset's description. Its `env_spec` names code to import and call, and is never looked at."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.datasets.minari.location import METADATA
from distrl.envs.spaces import describe


@dataclass(frozen=True)
class Metadata:
    data_format: str
    episodes: int
    steps: int
    spaces: Spaces


def read_metadata(directory: Path) -> Metadata:
    if not (directory / METADATA).is_file():
        raise InputError(f"there is no {METADATA} in {directory}. Give a dataset of Minari 0.5 or later.")
    found = json.loads((directory / METADATA).read_bytes())
    if not (found.get("observation_space") and found.get("action_space")):
        raise InputError(
            f"its {METADATA} does not give both spaces, and distrl does not run the environment that a "
            "dataset names. Save the dataset again with Minari 0.5 or later."
        )
    spaces = describe(*(_space(json.loads(found[key])) for key in ("observation_space", "action_space")))
    return Metadata(found["data_format"], int(found["total_episodes"]), int(found["total_steps"]), spaces)


def _space(description: dict[str, Any]) -> gym.Space[Any]:
    from minari.serialization import deserialize_space

    # Minari would sort a Dict's keys, but a policy has them in its environment's order, as they are stored.
    if description["type"] == "Dict":
        return gym.spaces.Dict([(key, _space(inner)) for key, inner in description["subspaces"].items()])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple(map(_space, description["subspaces"]))
    space: gym.Space[Any] = deserialize_space(description)
    return space
