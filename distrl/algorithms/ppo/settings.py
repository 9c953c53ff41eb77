"""The `ppo` section of a config."""

import math
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from distrl.core.schedule import Schedule
from distrl.core.settings import Count, Fraction, Integer, NonNegative, Positive, Settings

_USUAL_SEQUENCE = 16


class PPOSettings(Settings):
    rollout_length: Count = 128
    """Steps of each environment in a fragment."""
    batch_size: Count | None = None
    """Steps in an update, rounded to whole fragments with a warning.
    Default: `actors` times `envs_per_actor` times `rollout_length`.
    """
    minibatch_size: Count = 256
    """Steps in a gradient step; at most the batch."""
    sequence_length: Annotated[Count, Field(le=1024)] | None = None
    """With memory, the steps that are trained on as one sequence. It must divide `rollout_length`.
    Default: the divisor of `rollout_length` nearest to 16.
    """
    epochs: Annotated[Count, Field(le=1000)] = 10
    """Passes over each batch.
    Default varies: with images 4.
    """
    max_lag: Annotated[Integer, Field(ge=0, le=64)] = 1
    """How many versions old a fragment may be, unless
    [its environment made it late](distributed.md#failures). 0 is on-policy; above 0, acting
    overlaps learning.
    """
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """Adam's step size.
    Default varies: with images half that.
    """
    clip_range: Schedule = Schedule(start=0.2, end=0.2)
    """How far from 1 the probability ratio may go before it is clipped."""
    entropy_weight: Schedule = Schedule(start=0.0, end=0.0)
    """Of the entropy bonus.
    Default varies: with discrete actions 0.01.
    """
    gae_lambda: Fraction = 0.95
    """From one-step advantages at 0 to whole returns at 1.
    Default varies: with discrete actions 0.97.
    """
    value_weight: NonNegative = 1.0
    """Of the critic's loss, which is half its squared error.
    Default varies: with images 0.5.
    """
    value_clip: Positive | None = None
    """Clips the critic's change, in normalised returns."""
    target_kl: Positive | None = None
    """Ends an update after an epoch whose mean KL is above this."""
    max_grad_norm: Positive = 0.5
    """A longer gradient is scaled down to this."""
    normalize_returns: bool = True
    """The critic learns standardised returns."""
    initial_std: Positive = 0.5
    """The first spread of Box actions, before rescaling."""

    @property
    def steps_in_sequence(self) -> int:
        """With memory. If not set, the divisor of the rollout that is nearest to the usual length."""
        divisors = (n for n in range(1, 1025) if self.rollout_length % n == 0)
        return self.sequence_length or min(divisors, key=lambda n: abs(math.log(n / _USUAL_SEQUENCE)))

    @field_validator("sequence_length")
    @classmethod
    def _check_divides(cls, length: int | None, known: ValidationInfo) -> int | None:
        if length and (rollout := known.data.get("rollout_length", length)) % length:
            raise ValueError(f"should divide ppo.rollout_length, which is {rollout}")
        return length
