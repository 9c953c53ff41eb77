"""Defaults that suit an environment, for the keys that the user leaves out."""

import logging

from distrl.agent.spec import build_connectors
from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.config.sources import Tree, merged
from distrl.core.errors import InputError
from distrl.core.specs import MASK, Columns
from distrl.envs.probe import Probe
from distrl.networks.shapes import require_images, smallest_side

log = logging.getLogger(__name__)

_IMAGE_NETWORK = {"hidden": [256], "activation": "relu", "shared": True}
_BY_PREFERENCE = ("nature_cnn", "simple")
_PLACES = {
    "observation": f"the observation space has no key '{MASK}'",
    "info": f"the info from reset() has no '{MASK}'",
    "method": "the environment has no method action_masks()",
}


def suited_defaults(asked: Config, probe: Probe, stored: Config | None) -> Tree:
    """A run that is resumed keeps its mask and encoder, also one from before there were any."""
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
    encoder = encoder or _fitting_encoder(columns)
    board = {"board_shape": probe.board_shape} if encoder == "board" else {}
    has_images = bool(board) or (encoder != "none" and any(one.kind == "image" for one in columns.values()))
    parts = spaces.named_parts(without_mask=mask == "observation").values()
    usual = {
        MASK: mask,
        "refuse_late_mask": bool(spaces.layout.branches) and not (is_mask_chosen or probe.mask_sources),
        "normalize_observations": not all(part.choices for part in parts),
        "network": {"encoder": encoder, **board, **(_IMAGE_NETWORK if has_images else {})},
    }
    return merged(usual, ALGORITHMS[asked.algorithm].defaults(spaces, has_images))


def _fitting_encoder(columns: Columns) -> str:
    sides = [min(column.shape[:2]) for column in columns.values() if column.kind == "image"]
    sides += [sorted(column.shape)[-2] for column in columns.values() if column.kind == "array"]
    if max(sides, default=0) < smallest_side(_BY_PREFERENCE[-1]):
        return "none"
    encoder = next((name for name in _BY_PREFERENCE if smallest_side(name) <= min(sides)), _BY_PREFERENCE[-1])
    try:
        require_images(encoder, columns)
    except InputError as obstacle:
        log.warning("The images are flattened, which learns slowly. %s", obstacle)
        return "none"
    return encoder
