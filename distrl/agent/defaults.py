"""Defaults that suit an environment, for the keys that the user leaves out."""

import logging

from distrl.agent.spec import build_connectors
from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.config.sources import Tree, merged
from distrl.connectors.defaults import with_flattened
from distrl.connectors.registry import Entry
from distrl.core.errors import InputError
from distrl.core.specs import MASK, Columns
from distrl.envs.probe import Probe
from distrl.networks.shapes import smallest_side, to_an_image

log = logging.getLogger(__name__)

_IMAGE_NETWORK = {"hidden": [256], "activation": "relu", "shared": True}
_BY_PREFERENCE = ("nature_cnn", "simple")
_PLACES = {
    "observation": f"the observation space has no key '{MASK}'",
    "info": f"the info from reset() has no '{MASK}'",
    "method": "the environment has no method action_masks()",
}


def suited_defaults(asked: Config, probe: Probe, stored: Config | None) -> tuple[Tree, list[Entry]]:
    """Also the connectors to use in place of the user's, if the default encoder needs one more.

    A run that is resumed keeps its mask and encoder, also one from before there were any.
    """
    spaces = probe.spaces
    if is_mask_chosen := MASK in asked.model_fields_set:
        mask = asked.action_mask
    else:
        mask = stored.action_mask if stored else next(iter(probe.mask_sources), "none")
    if mask != "none" and mask not in probe.mask_sources:
        reason = _PLACES[mask] if spaces.layout.branches else "the actions are not discrete"
        raise InputError(f"{MASK} is {mask}, but {reason}. Leave the key out, and a mask is looked for.")
    plain = asked.model_copy(update={MASK: mask, "normalize_observations": False})
    is_chosen = "encoder" in asked.network.model_fields_set
    encoder = asked.network.encoder if is_chosen else stored.network.encoder if stored else None
    columns = {} if encoder == "none" else build_connectors(plain, spaces, 1, keep_images=True).columns
    encoder, connectors = encoder or _fitting_encoder(columns), []
    if not is_chosen and encoder in _BY_PREFERENCE and (others := _not_for_convolutions(columns)):
        connectors = with_flattened(asked.connectors, others)
    board = {"board_shape": probe.board_shape} if encoder == "board" else {}
    has_images = bool(board) or (encoder != "none" and any(one.kind == "image" for one in columns.values()))
    parts = spaces.named_parts(without_mask=mask == "observation").values()
    usual = {
        MASK: mask,
        "refuse_late_mask": bool(spaces.layout.branches) and not (is_mask_chosen or probe.mask_sources),
        "normalize_observations": not all(part.choices for part in parts),
        "network": {"encoder": encoder, **board, **(_IMAGE_NETWORK if has_images else {})},
    }
    return merged(usual, ALGORITHMS[asked.algorithm].defaults(spaces, has_images)), connectors


def _fitting_encoder(columns: Columns) -> str:
    """For the images that are large enough for any."""
    least, others = smallest_side(_BY_PREFERENCE[-1]), _not_for_convolutions(columns)
    for name in others:
        if (column := columns[name]).kind == "array" and sorted(column.shape)[-2] >= least:
            log.warning(
                "'%s' is %s, and is flattened, which learns slowly.%s", name, column, to_an_image(column)
            )
    sides = [
        min(one.shape[:2]) for name, one in columns.items() if one.kind == "image" and name not in others
    ]
    return next((name for name in _BY_PREFERENCE if smallest_side(name) <= min(sides, default=0)), "none")


def _not_for_convolutions(columns: Columns) -> list[str]:
    least = smallest_side(_BY_PREFERENCE[-1])
    return [
        name
        for name, column in columns.items()
        if column.kind == "array" or (column.kind == "image" and min(column.shape[:2]) < least)
    ]
