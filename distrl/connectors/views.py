"""Checks a run's views against its columns. `window` serves them to acting, and `inputs` to training."""

from collections.abc import Mapping

import numpy as np

from distrl.core.errors import InputError, suggest
from distrl.core.rewards import RewardScale
from distrl.core.spaces import ActionLayout
from distrl.core.specs import CRITIC, MASK, Columns, is_observation
from distrl.core.views import BoundView, Inputs, View


class Views:
    """A run's model inputs: its views, and each observation column whose name no view has taken."""

    def __init__(
        self,
        views: Mapping[str, View],
        observations: Columns,
        steps: Columns,
        actions: ActionLayout,
        scales: Mapping[str, RewardScale],
    ) -> None:
        """`scales` are those of the reward columns that are viewed."""
        columns = {name: one for name, one in observations.items() if name != CRITIC} | steps
        self.bound = {name: _bind(name, view, columns, actions, scales) for name, view in views.items()}
        self.plain = [name for name in observations if name not in views]
        # Sorted, so that a network does not depend on the order in which a config lists its views.
        names = [*observations, *sorted(set(views) - set(observations))]
        acting = [name for name in names if name in self.plain or self.bound[name].acting]
        training = [name for name in names if name in self.plain or self.bound[name].training]
        columns = observations | {name: view.output for name, view in self.bound.items()}
        mask = {MASK: steps[MASK]} if MASK in steps else {}
        self.inputs = Inputs(*({name: columns[name] for name in side} | mask for side in (acting, training)))

    def margins(self, stored: Columns) -> tuple[dict[str, int], dict[str, int]]:
        """Returns how many rows of each column a fragment needs from before it, and from after it."""
        past: dict[str, int] = {}
        ahead: dict[str, int] = {}
        for view in filter(lambda view: view.training, self.bound.values()):
            # A connector may mix the stored observations, so they travel together. A fragment already holds
            # the observation that follows its last step.
            back, forth = -int(view.shifts.min()), int(view.shifts.max()) - view.of_observation
            for name in (*(stored if view.of_observation else [view.column]), "continues"):
                for margin, rows in ((past, back), (ahead, forth)):
                    if rows > margin.get(name, 0):
                        margin[name] = rows
        return past, ahead


def _bind(
    name: str, view: View, columns: Columns, actions: ActionLayout, scales: Mapping[str, RewardScale]
) -> BoundView:
    column = view.column or name
    if column not in columns:
        joined = " All but the images are joined into 'obs'." if is_observation(column) else ""
        raise InputError(
            f"The view '{name}' asks for the column '{column}', which this run does not have."
            f"{joined or suggest(column, columns)} Set its `column` to one of: {', '.join(columns)}."
        )
    newest_known = 0 if is_observation(column) else -1
    looks_ahead = max(view.shifts) > newest_known
    use = view.use or ("training" if looks_ahead else "both")
    if looks_ahead and use != "training":
        raise InputError(
            f"The view '{name}' is for acting, but '{column}' at the shift {max(view.shifts)} is not known "
            f"when the action is chosen. End it at {newest_known}, or set its `use` to training."
        )
    shifts, is_stack = np.array(view.shifts), not isinstance(view.shift, int)
    acting, training = use != "training", use != "acting"
    return BoundView(column, columns[column], shifts, is_stack, acting, training, actions, scales.get(column))
