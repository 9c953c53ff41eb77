"""The `alphazero` section of a config."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from distrl.core.schedule import Schedule
from distrl.core.settings import Count, Fraction, Integer, NonNegative, Number, Positive, Settings
from distrl.mcts.settings import SearchSettings


class RankedSettings(Settings):
    percentile: Annotated[Number, Field(ge=0, le=100)] = 75.0
    """Of the recent returns, which is the threshold."""
    episodes: Annotated[Count, Field(le=1_000_000)] = 250
    """How many returns are kept."""
    priming_episodes: Annotated[Integer, Field(ge=0, le=1_000_000)] = 0
    """The run starts with so many episodes of random legal actions. They count as steps, and are not trained
    on.
    """
    best_return: Number | None = None
    """The best possible return, which always wins. Any other tie is settled by a coin."""


class AlphaZeroSettings(SearchSettings):
    temperature: Schedule = Schedule(start=1.0, end=1.0)
    """PUCT draws its action in proportion to the visits to the power of 1 over this."""
    temperature_moves: Annotated[Integer, Field(ge=0)] = 30
    """After so many steps of an episode, PUCT takes the most visited action."""
    random_moves: Fraction = 0.0
    """The chance of a random legal action in place of the search's."""

    rollout_length: Count = 8
    """Steps of each environment in a fragment."""
    replay_size: Count = 100_000
    """Observations held.
    Default varies: what fits 1 GiB if that is less, but at least 5,000.
    """
    warmup_steps: Annotated[Integer, Field(ge=0)] = 1000
    """Steps before the first update."""
    batch_size: Annotated[Count, Field(le=65536)] = 256
    """Steps drawn for an update."""
    updates_per_step: Annotated[Positive, Field(le=1000)] = 0.125
    """Over the steps of all actors.
    Default varies: for a game 0.03125.
    """
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """Adam's step size."""
    max_grad_norm: Positive = 5.0
    """A longer gradient is scaled down to this."""
    value_weight: NonNegative = 1.0
    """Of the value's squared error in the loss."""
    value_lambda: Fraction = 1.0
    """Below 1, the search's values [stand in for part of the outcome](alphazero.md#learning)."""

    ranked_rewards: RankedSettings | None = None
    """[Ranks returns](#alphazeroranked_rewards) against recent ones; `true` does so with the defaults."""

    @field_validator("ranked_rewards", mode="before")
    @classmethod
    def _read_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value
