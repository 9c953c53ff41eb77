"""Defaults that suit an environment, for the keys that the user leaves out."""

import logging

from distrl.agent.ppo_defaults import ADVANTAGE_FLOOR, small_task_defaults
from distrl.agent.spec import build_connectors, critic_columns
from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.config.sources import Tree, merged
from distrl.connectors.defaults import with_flattened
from distrl.core.entries import Entry
from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK, Column, Columns
from distrl.envs.probe import Probe
from distrl.networks.shapes import image_advice, smallest_side

log = logging.getLogger(__name__)

_IMAGE_NETWORK = {"hidden": [256], "activation": "relu", "shared": True}
_IMAGE_ENCODERS = ("nature_cnn", "simple")  # in order of preference
_GRID = "grid"
_GRID_NETWORK = {"hidden": [64], "encoder_width": 128}
# By section. From a lower rate, PPO stalls on MinAtar.
_GRID_SETTINGS = {"ppo": {"learning_rate": {"start": 2e-3, "end": 5e-5}, "advantage_floor": ADVANTAGE_FLOOR}}
# For a run with demonstrations or `init_from`. A trained policy needs few random actions. Layer normalisation
# keeps a critic from overrating actions that demonstrations never take (Ball et al. 2023); with `init_from`,
# the old run's normalisation wins. So does an algorithm's own default for one of these keys.
_TRAINED_SETTINGS: dict[str, Tree] = {"dqn": {"epsilon": 0.05}, "ddpg": {"normalization": "layer"}}
_MATCHES = {"eval_every": 50_000, "eval_episodes": 20, "eval_opponent": "random"}
_GRID_SIDES = range(5, 41)  # anything narrower or longer is more likely a stack of vectors
_MISSING_MASK = {
    "observation": f"the observation space has no key '{MASK}'",
    "info": f"the info from reset() has no '{MASK}'",
    "method": "the environment has no method action_masks()",
}


def env_defaults(asked: Config, probe: Probe, stored: Config | None) -> tuple[Tree, list[Entry]]:
    """Return the defaults, and a replacement for `connectors` if the default encoder needs one more.

    A resumed run keeps the mask, the critic's keys and the encoder that it has `stored`.
    """
    spaces = probe.spaces
    if is_mask_chosen := MASK in asked.model_fields_set:
        mask = asked.action_mask
    else:
        mask = stored.action_mask if stored else next(iter(probe.mask_sources), "none")
    if mask != "none" and mask not in probe.mask_sources:
        reason = _MISSING_MASK[mask] if spaces.layout.branches else "the actions are not discrete"
        raise InputError(f"{MASK} is {mask}, but {reason}. Leave the key out, and a mask is looked for.")
    critic_keys = _critic_keys(asked, spaces, stored)
    plain = asked.model_copy(update={MASK: mask, "normalize_observations": False, "critic_keys": critic_keys})
    critic_columns(plain, spaces)  # refuses wrong keys
    is_chosen = "encoder" in asked.network.model_fields_set
    encoder = asked.network.encoder if is_chosen else stored.network.encoder if stored else None
    columns = {} if encoder == "none" else build_connectors(plain, spaces, 1, keep_images=True).columns
    # A search would be slow with convolutions, and a user's algorithm may have dense layers of its own.
    may_be_grid = ":" not in asked.algorithm and not ALGORITHMS[asked.algorithm].searches
    encoder, connectors = encoder or _default_encoder(columns, may_be_grid), []
    if (
        not is_chosen
        and encoder in (*_IMAGE_ENCODERS, _GRID)
        and (others := _columns_to_flatten(columns, encoder))
    ):
        connectors = with_flattened(asked.connectors, others)
    board = {"board_shape": probe.board_shape} if encoder == "board" else {}
    has_images = bool(board) or (encoder != "none" and any(one.kind == "image" for one in columns.values()))
    parts = spaces.named_parts(without_mask=mask == "observation").values()
    network = (_IMAGE_NETWORK if has_images else {}) | (_GRID_NETWORK if encoder == _GRID else {})
    defaults = {
        MASK: mask,
        "critic_keys": critic_keys,
        "refuse_late_mask": bool(spaces.layout.branches) and not (is_mask_chosen or probe.mask_sources),
        "normalize_observations": not all(part.choices for part in parts),
        "network": {"encoder": encoder, **board, **network},
    }
    algorithm = ALGORITHMS[asked.algorithm]
    if any(one and (one.demonstrations or one.init_from) for one in (asked, stored)):
        defaults[algorithm.section] = _TRAINED_SETTINGS.get(algorithm.section, {})
    defaults = merged(defaults, algorithm.defaults(spaces, has_images))
    if encoder == _GRID and algorithm.section in _GRID_SETTINGS:
        defaults = merged(defaults, {algorithm.section: _GRID_SETTINGS[algorithm.section]})
    if asked.algorithm == "ppo":
        defaults = merged(defaults, small_task_defaults(asked, probe, stored, has_images))
    return defaults | (_MATCHES if asked.self_play else {}), connectors


def _critic_keys(asked: Config, spaces: Spaces, stored: Config | None) -> list[str]:
    """By default, those that simulators use for what a real robot cannot measure."""
    if "critic_keys" in asked.model_fields_set:
        return asked.critic_keys
    if stored:
        return stored.critic_keys
    keys = dict.fromkeys(part.keys[0] for part in spaces.observation if part.path and part.path[0] != MASK)
    found = [key for key in keys if key == "critic" or key.startswith("privileged")]
    is_built_in = ":" not in asked.algorithm  # a user's own would not know to give them to its critic
    return found if is_built_in and len(found) < len(keys) else []


def _default_encoder(columns: Columns, may_be_grid: bool) -> str:
    """The preferred encoder that fits the large images. Without any, `grid` if there is a small grid."""
    min_side, others = smallest_side(_IMAGE_ENCODERS[-1]), _columns_to_flatten(columns, _IMAGE_ENCODERS[-1])
    for name in others:
        if (column := columns[name]).kind == "array" and sorted(column.shape)[-2] >= min_side:
            log.warning(
                "'%s' is %s, and is flattened, which learns slowly.%s", name, column, image_advice(column)
            )
    sides = [
        min(one.shape[:2]) for name, one in columns.items() if one.kind == "image" and name not in others
    ]
    if sides:
        return next(name for name in _IMAGE_ENCODERS if smallest_side(name) <= min(sides))
    return _GRID if may_be_grid and any(map(_is_grid, columns.values())) else "none"


def _is_grid(column: Column) -> bool:
    return (
        column.kind == "image"
        and column.dtype == "uint8"
        and all(one in _GRID_SIDES for one in column.shape[:2])
    )


def _columns_to_flatten(columns: Columns, encoder: str) -> list[str]:
    def is_encoded(image: Column) -> bool:
        return (
            _is_grid(image)
            if encoder == _GRID
            else min(image.shape[:2]) >= smallest_side(_IMAGE_ENCODERS[-1])
        )

    return [
        name
        for name, column in columns.items()
        if column.kind == "array" or (column.kind == "image" and not is_encoded(column))
    ]
