"""The `ppo` section of a config."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field, ValidationInfo, field_validator

from distrl.core.settings import Count, Fraction, Integer, NonNegative, Positive, Schedule, Settings

_USUAL_SEQUENCE = 16


class PPOSettings(Settings):
    adjustable_keys = (
        *("rollout_length", "batch_size", "minibatch_size", "sequence_length", "epochs", "max_lag"),
        *("learning_rate", "desired_kl", "clip_range", "entropy_weight", "gae_lambda", "value_weight"),
        *("value_clip", "target_kl", "max_grad_norm", "clip_critic_apart"),
        *("max_kl", "advantage_floor", "correlation_time", "correlated_steps", "bounds_weight"),
        *("reference_weight", "reference_every"),
    )
    restarted_state: ClassVar[Mapping[str, str]] = {"learning_rate": "steered_rate"}

    rollout_length: Count = 128
    """The number of steps of each environment in a fragment."""
    batch_size: Count | None = None
    """The number of steps in one update. It is rounded to whole fragments, with a warning.
    Default: `actors` times `envs_per_actor` times `rollout_length`.
    """
    minibatch_size: Count = 256
    """The number of steps in one gradient step. It is capped at the batch size."""
    sequence_length: Annotated[Count, Field(le=1024)] | None = None
    """With `network.memory`, the number of consecutive steps that are trained on as one sequence. It must
    divide `rollout_length`.
    Default: the divisor of `rollout_length` nearest to 16.
    """
    epochs: Annotated[Count, Field(le=1000)] = 10
    """The number of passes over each batch.
    Default varies: with images 4; see also [small tasks](ppo.md#defaults-for-small-tasks).
    """
    max_lag: Annotated[Integer, Field(ge=0, le=64)] = 1
    """How many policy versions old a fragment may be, unless [its environment made it
    late](distributed.md#failures). With 0, training is strictly on-policy. Above 0, acting overlaps
    learning.
    """
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """The learning rate of Adam.
    Default varies: with images half that, and from 0.002 to 0.00005 with the encoder `grid`; see also
    [small tasks](ppo.md#defaults-for-small-tasks).
    """
    desired_kl: Positive | None = None
    """[Steers the learning rate](ppo.md#a-learning-rate-that-follows-the-kl) so that an update moves the
    policy by about this KL divergence. `learning_rate` then gives only the first value.
    Default varies: 0.01 for a batched simulator of 64 environments or more.
    """
    max_kl: Positive | None = None
    """[Lowers the learning rate](ppo.md#a-limit-on-the-kl) below its schedule while updates move the policy
    by more than this KL divergence. It has no effect with `desired_kl`.
    Default varies: for [small tasks](ppo.md#defaults-for-small-tasks), 0.02 with continuous actions and 0.05
    with memory.
    """
    clip_range: Schedule = Schedule(start=0.2, end=0.2)
    """How far the probability ratio may move from 1 before it is clipped."""
    entropy_weight: Schedule = Schedule(start=0.0, end=0.0)
    """The weight of the entropy bonus in the loss.
    Default varies: with discrete actions 0.01; see also [small tasks](ppo.md#defaults-for-small-tasks).
    """
    gae_lambda: Fraction = 0.95
    """The lambda of generalised advantage estimation. 0 gives one-step advantages, and 1 uses whole
    returns.
    Default varies: with discrete actions 0.97; see also [small tasks](ppo.md#defaults-for-small-tasks).
    """
    advantage_floor: NonNegative = 0.0
    """Advantages are divided by their deviation in the batch, but [by no less](ppo.md#small-advantages) than
    this share of the returns' deviation.
    Default varies: 0.1 for [small tasks](ppo.md#defaults-for-small-tasks).
    """
    value_weight: NonNegative = 1.0
    """The weight of the critic's loss, which is half its squared error.
    Default varies: with images 0.5.
    """
    value_clip: Positive | None = None
    """Clips how far the critic's value may move in one update, in normalised returns."""
    target_kl: Positive | None = None
    """Ends an update early, after an epoch whose mean KL divergence is above this value."""
    max_grad_norm: Positive = 0.5
    """A gradient with a larger norm is scaled down to this norm."""
    clip_critic_apart: bool = False
    """Applies `max_grad_norm` to the critic's gradient and the policy's separately. Clipped together, a large
    gradient of the policy also holds back the critic.
    Default varies: true for a batched simulator of 64 environments or more, and for [small
    tasks](ppo.md#defaults-for-small-tasks) with continuous actions.
    """
    normalize_returns: bool = True
    """Train the critic on returns that are standardised by their running mean and deviation."""
    initial_std: Positive = 0.5
    """The initial standard deviation of continuous actions, before they are rescaled to their bounds.
    Default varies: up to 1 for [small tasks](ppo.md#defaults-for-small-tasks) with 3 to 7 action values.
    """
    bounds_weight: NonNegative = 0.0
    """The weight of a penalty on the means of continuous actions that [lie near or beyond their
    bounds](ppo.md#means-near-the-bounds).
    Default varies: 0.05 for [small tasks](ppo.md#defaults-for-small-tasks) with three or more action values.
    """
    reference_weight: NonNegative = 0.0
    """The weight of a penalty on the KL divergence from [a past copy of the
    policy](ppo.md#a-reference-policy).
    Default varies: 0.5 in [self-play](ppo.md#defaults-for-self-play).
    """
    reference_every: Count = 40
    """The number of updates after which that copy is renewed."""
    correlation_time: Annotated[NonNegative, Field(le=10_000)] = 0.0
    """For how many steps the noise of continuous actions [stays correlated](ppo.md#correlated-noise) at the
    start of a run. With 0, each step's noise is independent.
    Default varies: 12 for [small tasks](ppo.md#defaults-for-small-tasks), with one or two action values,
    at least 300,000 `steps`, and no `init_from` or `demonstrations`.
    """
    correlated_steps: Count = 80_000
    """The number of environment steps over which `correlation_time` falls linearly to 0."""

    @property
    def steps_in_sequence(self) -> int:
        """`sequence_length`, or its default."""
        divisors = (n for n in range(1, 1025) if self.rollout_length % n == 0)
        return self.sequence_length or min(divisors, key=lambda n: abs(math.log(n / _USUAL_SEQUENCE)))

    @field_validator("sequence_length")
    @classmethod
    def _check_divides(cls, length: int | None, known: ValidationInfo) -> int | None:
        if length and (rollout := known.data.get("rollout_length", length)) % length:
            raise ValueError(f"should divide ppo.rollout_length, which is {rollout}")
        return length
