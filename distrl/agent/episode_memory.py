"""What a loaded policy remembers of the episodes that are under way."""

import copy

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.connectors.window import Window
from distrl.core.errors import InputError
from distrl.core.specs import ALL, Array, Index


class EpisodeMemory:
    """The connectors' carries and the views' recent steps, with a slot for each episode."""

    def __init__(self, parts: AgentSpec) -> None:
        """Takes the connectors as they are now, which a user may have edited."""
        views = parts.current_views()
        trained, now = (one.inputs.acting for one in (parts.views, views))
        old_shapes, shapes = ({name: one.shape for name, one in side.items()} for side in (trained, now))
        if shapes != old_shapes:
            trained_on, found = (
                ", ".join(f"{name} {one}" for name, one in side.items()) for side in (trained, now)
            )
            raise InputError(f"The edited connectors give {found}, but the network takes {trained_on}.")
        self.connectors, self.action_connectors = parts.connectors, parts.action_connectors
        self._stages = self.connectors.stages, self.action_connectors.stages
        self.window = Window(views, self.connectors, parts.slots)
        self.has_acted = np.zeros(parts.slots, bool)
        self.has_critic_gap = np.zeros(parts.slots, bool)  # a critic with memory missed its own inputs
        self.clear(ALL)

    def __len__(self) -> int:
        return len(self.has_acted)

    @property
    def is_outdated(self) -> bool:
        """Whether a pipeline has been edited since."""
        return (self.connectors.stages, self.action_connectors.stages) != self._stages

    def clear(self, slots: Index) -> None:
        self.has_acted[slots] = self.has_critic_gap[slots] = False
        for part in (self.window, self.connectors, self.action_connectors):
            part.clear(slots)

    def select(self, slots: Array) -> "EpisodeMemory":
        """An independent copy that has these `slots`, given by index. One may be there several times."""
        selected = copy.copy(self)
        selected.connectors = self.connectors.select(slots)
        selected.action_connectors = self.action_connectors.select(slots)
        selected.window = self.window.select(slots)
        selected.has_acted, selected.has_critic_gap = self.has_acted[slots], self.has_critic_gap[slots]
        return selected
