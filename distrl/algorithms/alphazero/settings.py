"""The `alphazero` section of a config."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from distrl.core.settings import Count, Fraction, Integer, NonNegative, Number, Positive, Schedule, Settings
from distrl.mcts.settings import SearchSettings


class RankedSettings(Settings):
    percentile: Annotated[Number, Field(ge=0, le=100)] = 75.0
    """The percentile of the recent returns that an episode must exceed to count as a win."""
    episodes: Annotated[Count, Field(le=1_000_000)] = 250
    """The number of recent returns that are kept."""
    priming_episodes: Annotated[Integer, Field(ge=0, le=1_000_000)] = 0
    """The number of episodes of random legal actions that start the run and provide the first returns.
    They count as steps, but are not trained on.
    """
    best_return: Number | None = None
    """The best possible return, which always counts as a win. Any other tie with the threshold is decided
    at random.
    """


class AlphaZeroSettings(SearchSettings):
    adjustable_keys = (
        *("simulations", "reuse_subtree", "puct_weight", "dirichlet_alpha", "dirichlet_share"),
        *("gumbel_actions", "gumbel_scale", "temperature", "temperature_moves", "random_moves"),
        *("rollout_length", "batch_size", "updates_per_step", "learning_rate", "max_grad_norm"),
        "value_weight",
    )

    temperature: Schedule = Schedule(start=1.0, end=1.0)
    """PUCT samples its action in proportion to the visit counts raised to the power 1 / `temperature`."""
    temperature_moves: Annotated[Integer, Field(ge=0)] = 30
    """After this many steps of an episode, PUCT takes the most visited action."""
    random_moves: Fraction = 0.0
    """The probability of playing a random legal action instead of the one that the search chose."""

    rollout_length: Count = 8
    """The number of steps of each environment in a fragment."""
    replay_size: Count = 100_000
    """The number of observations that the replay buffer holds.
    Default varies: what fits 1 GiB if that is less, but at least 5,000.
    """
    warmup_steps: Annotated[Integer, Field(ge=0)] = 1000
    """The number of environment steps before the first update."""
    batch_size: Annotated[Count, Field(le=65536)] = 256
    """The number of steps that are sampled for one update."""
    updates_per_step: Annotated[Positive, Field(le=1000)] = 0.125
    """The number of gradient updates for each environment step, counting the steps of all actors.
    Default varies: for a game 0.03125.
    """
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """The learning rate of Adam."""
    max_grad_norm: Positive = 5.0
    """A gradient with a larger norm is scaled down to this norm."""
    value_weight: NonNegative = 1.0
    """The weight of the value's squared error in the loss."""
    value_lambda: Fraction = 1.0
    """Below 1, the search's values [replace part of the outcome](alphazero.md#learning) in the value
    target.
    """

    ranked_rewards: RankedSettings | None = None
    """Turns each return into a win or a loss by [ranking it](#alphazeroranked_rewards) against recent
    ones. `true` uses the default settings.
    """

    @field_validator("ranked_rewards", mode="before")
    @classmethod
    def _read_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value
