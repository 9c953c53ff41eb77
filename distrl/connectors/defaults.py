"""Adds the connectors that every run needs to those that a config lists."""

from collections.abc import Sequence

from distrl.connectors.critic import PipelineWithCritic
from distrl.connectors.normalize import Normalize
from distrl.connectors.pipeline import Pipeline
from distrl.core.entries import Entry, split
from distrl.core.spaces import ActionLayout, Actions
from distrl.core.specs import Columns

_NEED_IMAGES = ("grayscale", "resize")


def observation_pipeline(
    listed: Sequence[Entry],
    columns: Columns,
    slots: int,
    *,
    seed: int,
    keep_images: bool,
    normalize: bool,
    clip: float,
    critic: Columns | None = None,
) -> Pipeline:
    """The order is channel_order, `listed`, preprocess, normalize, unless `listed` names one of these.

    The columns `critic` go past all of them.
    """
    entries = [{"normalize": {"clip": clip}} if split(one) == ("normalize", {}) else one for one in listed]
    _add(entries, "preprocess", before=("normalize", "rnd"))
    if keep_images or any(split(entry)[0] in _NEED_IMAGES for entry in entries):
        _add(entries, "channel_order", before=(*_NEED_IMAGES, "preprocess"))
    if critic:
        pipeline: Pipeline = PipelineWithCritic(
            entries, columns, slots, seed, critic, clip if normalize else None
        )
    else:
        pipeline = Pipeline(entries, columns, slots, seed=seed)
    covered = {one.column for one in pipeline if isinstance(one, Normalize)}
    for name, column in pipeline.columns.items():
        is_usual = column.kind == "image" or (name == "obs" and column.kind == "vector")
        if normalize and is_usual and column.can_be_normalized and name not in covered:
            pipeline.insert(len(pipeline), {"normalize": {"clip": clip, "key": name}})
    return pipeline


def action_pipeline(
    listed: Sequence[Entry], actions: Actions, slots: int, *, seed: int, unsquash: bool
) -> Pipeline:
    """The order is `listed`, unsquash or clip, rebuild, unless `listed` names one of these."""
    entries, layout = list(listed), ActionLayout.of(actions)
    _add(entries, "rebuild", before=())
    if layout.continuous and not any(split(entry)[0] == "unsquash" for entry in entries):
        _add(entries, "unsquash" if unsquash else "clip", before=("clip", "rebuild"))
    return Pipeline(entries, {"action": layout.column}, slots, seed=seed, actions=actions)


def with_flattened(listed: Sequence[Entry], keys: list[str]) -> list[Entry]:
    """Adds a connector that flattens the columns `keys`, so that they join the vector."""
    index = _first(listed, ("preprocess", "normalize", "rnd"))
    return [*listed[:index], {"flatten": {"keys": [*keys]}}, *listed[index:]]


def _add(entries: list[Entry], name: str, before: Sequence[str]) -> None:
    if _first(entries, (name,)) == len(entries):
        entries.insert(_first(entries, before), name)


def _first(entries: Sequence[Entry], names: Sequence[str]) -> int:
    """Returns the index of the first entry with one of these names, or else the length."""
    return next((index for index, one in enumerate(entries) if split(one)[0] in names), len(entries))
