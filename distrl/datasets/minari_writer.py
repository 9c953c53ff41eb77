"""Writes a recording as a Minari dataset. It never creates or imports the environment that the file names."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from distrl.core.arguments import is_tagged
from distrl.core.errors import InputError
from distrl.core.spaces import Actions, BoxActions, DiscreteActions, NestedActions, ObservationPart
from distrl.core.specs import MASK, Array
from distrl.datasets.chunks import ChunkSpec, Origin
from distrl.datasets.guards import first_line
from distrl.datasets.minari import UNCLIPPED_INFO, datasets_root
from distrl.datasets.opening import find_recording, reading_errors
from distrl.datasets.recording import open_recording
from distrl.datasets.streaming import Episode, from_paths, recorded_episodes
from distrl.envs.nested import leaves, map_leaves


class Conversion(NamedTuple):
    directory: Path
    episodes: int
    steps: int
    unfinished: int  # episodes in the recording, whether or not they were written


def write_minari(name: str, dataset_id: str, skip_unfinished: bool) -> Conversion:
    """The dataset is made in a hidden directory and then renamed, so it is either complete or absent."""
    if not (path := find_recording(name)):
        raise InputError(f"'{name}' is not a recording. Name one, or a run that has record=true.")
    namespace, target = _namespace(dataset_id), datasets_root() / dataset_id
    if os.path.lexists(target):
        raise InputError(f"{target} already exists. Choose another name or version.")
    with reading_errors(path), open_recording(path) as recording:
        buffers = _Buffers(
            recorded_episodes(recording.spec, recording.chunks), recording.spec, skip_unfinished
        )
        try:
            datasets_root().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".distrl-", dir=datasets_root()) as hidden:
                # Minari cannot write to a relative path.
                (data := Path(hidden, "dataset", "data").absolute()).mkdir(parents=True)
                storage = _new_storage(data, dataset_id, recording.spec, recording.origin)
                storage.update_episodes(buffers)
                if not (episodes := storage.total_episodes):
                    raise InputError(f"{path} holds no episode that has ended. Record some more.")
                steps = storage.total_steps
                _create_namespace(namespace)
                data.parent.rename(target)  # fails if another dataset has appeared there
        except (OSError, RuntimeError) as error:  # h5py raises either for a full disk
            raise InputError(f"Cannot write {target}: {first_line(error)}. Nothing of it is left.") from None
    return Conversion(target, episodes, steps, buffers.unfinished)


def _namespace(dataset_id: str) -> str | None:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        namespace: str | None = parse_dataset_id(dataset_id)[0]
    except (ValueError, TypeError):  # the second for an id without a version
        namespace = ""
    if namespace == "" or "//" in dataset_id:
        raise InputError(
            f"{dataset_id!r:.200} is not a Minari id. Write NAME-vN or NAMESPACE/NAME-vN, such as "
            "cartpole/expert-v0. MINARI_DATASETS_PATH chooses the directory."
        )
    return namespace


def _create_namespace(namespace: str | None) -> None:
    from minari.namespace import create_namespace, list_local_namespaces

    if namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)


def _new_storage(data: Path, dataset_id: str, spec: ChunkSpec, origin: Origin | None) -> Any:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    parts = spec.spaces.named_parts().items()
    by_path = {part.path: _observation_space(part, is_mask=name not in spec.columns) for name, part in parts}
    spaces = _as_space(from_paths(by_path)), _as_space(_action_spaces(spec.spaces.action))
    env_spec = _env_spec(origin) if origin and not spec.spaces.agents else None
    storage = MinariStorage.new(data, *spaces, env_spec, "hdf5", jpeg_encoding=False)
    description = "Recorded with distrl" + (f" on {origin.env}." if origin else ".")
    storage.update_metadata(
        {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
    )
    return storage


def _env_spec(origin: Origin) -> EnvSpec | None:
    """Only where Gymnasium alone makes the recorded environment. A near miss would mislead."""
    has_more = origin.model_dump(exclude={"env", "env_args", "code_digest"}, exclude_defaults=True)
    registered = gym.registry.get(origin.env)
    if has_more or not (registered and isinstance(registered.entry_point, str)) or _has_tags(origin.env_args):
        return None
    spec = EnvSpec.from_json(registered.to_json())
    arguments: dict[str, Any] = dict(origin.env_args)
    spec.max_episode_steps = arguments.pop("max_episode_steps", spec.max_episode_steps)
    spec.disable_env_checker = arguments.pop("disable_env_checker", spec.disable_env_checker)
    spec.kwargs |= arguments
    return spec


def _has_tags(value: Any) -> bool:
    """Whether it holds an argument that JSON cannot, such as a tuple or an array."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return is_tagged(value) or any(map(_has_tags, items))


def _observation_space(part: ObservationPart, is_mask: bool) -> gym.Space[Any]:
    """A recording does not store the bounds of a Box, so these are the type's."""
    if is_mask:
        return gym.spaces.Box(0, 1, part.shape, np.int8)
    if part.choices:
        return _choices(part.shape, part.choices, part.starts, "int64")
    if part.is_bytes:
        return gym.spaces.Box(0, 255, part.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, part.shape, np.float32)


def _action_spaces(actions: Actions) -> Any:
    if isinstance(actions, NestedActions):
        parts = tuple(map(_action_spaces, actions.parts))
        return parts if actions.keys is None else dict(zip(actions.keys, parts, strict=True))
    if isinstance(actions, DiscreteActions):
        return gym.spaces.Discrete(actions.size, start=actions.start)
    if not isinstance(actions, BoxActions):
        return _choices(actions.shape, actions.choices, actions.starts, actions.dtype)
    low, high = (
        np.array([missing if one is None else one for one in bounds], actions.dtype).reshape(actions.shape)
        for bounds, missing in ((actions.low, -np.inf), (actions.high, np.inf))
    )
    return gym.spaces.Box(low, high, actions.shape, low.dtype.type)


def _choices(
    shape: tuple[int, ...], choices: tuple[int, ...], starts: tuple[int, ...], dtype: str
) -> gym.Space[Any]:
    if not shape:
        return gym.spaces.Discrete(choices[0], start=starts[0])
    fits = dtype != "bool" and max(choices) <= np.iinfo(dtype).max
    kind = np.dtype(dtype if fits else "int64").type
    return gym.spaces.MultiDiscrete(np.reshape(choices, shape), kind, start=np.reshape(starts, shape))


def _as_space(spaces: Any) -> gym.Space[Any]:
    if isinstance(spaces, dict):  # from a list, since Gymnasium would sort the keys of a dict
        return gym.spaces.Dict([(_key(key), _as_space(one)) for key, one in spaces.items()])
    return gym.spaces.Tuple(map(_as_space, spaces)) if isinstance(spaces, tuple) else spaces


def _key(key: str | int) -> str:
    if "/" in (text := str(key)) or text in ("", "."):
        raise InputError(
            f"Minari's HDF5 files cannot hold the key {text!r:.80}. Rename it with a wrapper and record "
            "again, or read the episodes with distrl.read_episodes."
        )
    return text


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(one) for key, one in value.items()}
    return tuple(map(_with_text_keys, value)) if isinstance(value, tuple) else value


class _Buffers:
    """Minari's form of each episode: one more row of observations and infos than of steps."""

    def __init__(self, episodes: Iterable[Episode], spec: ChunkSpec, skip_unfinished: bool) -> None:
        self.unfinished = 0
        self._episodes, self._skip_unfinished = episodes, skip_unfinished
        self._can_clip = bool(spec.spaces.layout.continuous)

    def __iter__(self) -> Iterator[Any]:
        for episode in self._episodes:
            is_open = episode.final_observation is None
            self.unfinished += is_open
            # What an unfinished episode's last step led to is unknown, so that step is left out.
            if (steps := len(episode) - is_open) and not (is_open and self._skip_unfinished):
                yield self._buffer(episode, steps)

    def _buffer(self, episode: Episode, steps: int) -> Any:
        from minari.data_collector import EpisodeBuffer

        def after_reset(rows: Array) -> Array:
            return np.concatenate([np.zeros_like(rows[:1]), rows[:steps]])

        observations, is_last = episode.observations, np.arange(steps) == steps - 1
        if episode.final_observation is not None:
            finals = iter(leaves(episode.final_observation))
            observations = map_leaves(lambda rows: np.concatenate([rows, [next(finals)]]), observations)
        infos = {_key(key): after_reset(rewards) for key, rewards in episode.signals.items()}
        if (masks := episode.action_masks) is not None:
            infos[MASK] = np.concatenate([masks, np.ones_like(masks[:1])])[: steps + 1]
        if episode.log_probs is not None:
            infos["action_prob"] = after_reset(np.exp(episode.log_probs))
        if self._can_clip:
            infos[UNCLIPPED_INFO] = _with_text_keys(map_leaves(after_reset, episode.unclipped_actions))
        return EpisodeBuffer(
            seed=episode.seed,
            observations=_with_text_keys(observations),
            actions=_with_text_keys(map_leaves(lambda rows: rows[:steps], episode.actions)),
            rewards=episode.rewards[:steps],
            terminations=is_last & episode.terminated,
            truncations=is_last & (not episode.terminated),
            infos=infos,
        )
