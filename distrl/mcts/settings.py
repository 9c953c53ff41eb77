"""The config keys of the tree search, which are part of the `alphazero` section."""

from typing import Annotated, Literal

from pydantic import Field

from distrl.core.settings import Count, Fraction, Positive, Settings

MAX_SIMULATIONS = 100_000


class SearchSettings(Settings):
    search: Literal["gumbel", "puct"] = "gumbel"
    """The [search method](alphazero.md#the-search)."""
    simulations: Annotated[Count, Field(le=MAX_SIMULATIONS)] = 32
    """The number of simulations that are run to choose one action."""
    reuse_subtree: bool = True
    """In training, start the next search from the subtree of the chosen action."""

    puct_weight: Positive = 1.25
    """The weight of the prior against the values in PUCT. A higher one explores more."""
    dirichlet_alpha: Annotated[Positive, Field(ge=1e-3, le=1e3)] = 1.0
    """The concentration of the Dirichlet noise that PUCT adds at the root. A good value is 10 divided by
    the number of legal actions.
    """
    dirichlet_share: Fraction = 0.25
    """The share of the root's prior that the Dirichlet noise replaces."""

    gumbel_actions: Annotated[Count, Field(le=256)] = 16
    """The number of actions that Gumbel search considers at the root."""
    gumbel_scale: Annotated[Positive, Field(le=1e3)] = 0.1
    """The weight of the values against the logits in Gumbel search. A higher one makes self-play less
    varied. Outside training, games and ranked rewards use at least 1 at the root.
    """
