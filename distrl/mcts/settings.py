"""The keys that steer a search."""

from typing import Annotated, Literal

from pydantic import Field

from distrl.core.settings import Count, Fraction, Positive, Settings

MAX_SIMULATIONS = 100_000


class SearchSettings(Settings):
    search: Literal["gumbel", "puct"] = "gumbel"
    """See [The search](alphazero.md#the-search)."""
    simulations: Annotated[Count, Field(le=MAX_SIMULATIONS)] = 32
    """For each step."""
    reuse_subtree: bool = True
    """In training, the next search starts from the chosen action's subtree."""

    puct_weight: Positive = 1.25
    """PUCT's weight of the prior against values."""
    dirichlet_alpha: Annotated[Positive, Field(ge=1e-3, le=1e3)] = 1.0
    """Of PUCT's noise at the root. 10 over the number of legal actions suits."""
    dirichlet_share: Fraction = 0.25
    """That noise's share of the root's prior."""

    gumbel_actions: Annotated[Count, Field(le=256)] = 16
    """Considered at the root."""
    gumbel_scale: Annotated[Positive, Field(le=1e3)] = 0.1
    """The weight of values against logits; a high one makes self-play less varied. Outside training, games
    and ranked rewards use at least 1 at the root.
    """
