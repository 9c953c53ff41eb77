"""The keys that the `ddpg` and `dqn` sections share. A section may give them other defaults."""

from collections.abc import Collection
from typing import Annotated, ClassVar

from pydantic import Field

from distrl.core.errors import InputError
from distrl.core.settings import Count, Fraction, Integer, NonNegative, Positive, Schedule, Settings
from distrl.replay.rate_limiter import require_replay_size

BatchSize = Annotated[Count, Field(le=2**20)]
UpdateRate = Annotated[Positive, Field(le=1000)]
ReturnLength = Annotated[Count, Field(le=100)]


class OffPolicySettings(Settings):
    adjustable_keys: ClassVar[Collection[str]] = (
        *("batch_size", "updates_per_step", "rollout_length", "n_step", "importance_exponent"),
        *("sequence_length", "burn_in", "recency"),
    )

    batch_size: BatchSize = 256
    """The number of steps that are sampled for one update.
    Default varies: with images 64, [for SAC](ddpg.md#sacs-defaults) on a CPU 128.
    """
    updates_per_step: UpdateRate = 1.0
    """The number of gradient updates for each environment step, counting the steps of all actors. It may
    be a fraction.
    """
    warmup_steps: Annotated[Integer, Field(ge=0, le=10**15)] = 1000
    """The number of steps at the start of a run that take uniformly random actions and make no updates.
    Default varies: [for SAC](ddpg.md#sacs-defaults) up to 5,000.
    """
    rollout_length: Count = 16
    """The number of steps of each environment in a fragment."""

    replay_size: Count = 1_000_000
    """The number of observations that the replay buffer holds.
    Default varies: with images 100,000.
    """
    n_step: ReturnLength = 1
    """The number of rewards that are summed before bootstrapping from the critic. Above 1, [old steps must
    be rare](ddpg.md#n-step-returns).
    Default varies: [for SAC](ddpg.md#sacs-defaults) 3 where steps are short, except with `hindsight`.
    """
    recency: Annotated[NonNegative, Field(le=10)] = 0.0
    """How much [newer steps are preferred](ddpg.md#recent-steps). 0 samples all alike. It has no effect with
    `prioritized`.
    Default varies: [for SAC](ddpg.md#sacs-defaults) 1.
    """
    prioritized: bool = False
    """Sample steps [in proportion to their priority](ddpg.md#replay) instead of uniformly."""
    priority_exponent: Fraction = 0.6
    """A step's priority is its TD error raised to this power."""
    importance_exponent: Schedule = Schedule(start=0.4, end=1.0)
    """The exponent of the importance weights. At 1 they fully correct the bias of prioritised sampling."""

    sequence_length: Annotated[Count, Field(le=256)] = 8
    """With `network.memory`, the number of consecutive steps of a batch that [train as one
    sequence](networks.md#memory-from-a-replay).
    """
    burn_in: Annotated[Integer, Field(ge=0, le=256)] = 8
    """With `network.memory`, the number of earlier steps that the memory reads before each sequence."""


def require_usable_replay(section: str, settings: OffPolicySettings, envs_per_actor: int) -> None:
    if max(settings.importance_exponent.start, settings.importance_exponent.end) > 1:
        raise InputError(
            f"{section}.importance_exponent should be from 0 to 1, which undoes all of the bias."
        )
    require_replay_size(section, settings.replay_size, settings.rollout_length, envs_per_actor)
