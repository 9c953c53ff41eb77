"""The `ddpg` section of a config, which TD3 and SAC read too."""

from typing import Annotated, Literal

from pydantic import Field

from distrl.core.schedule import Schedule
from distrl.core.settings import Count, Fraction, Integer, NonNegative, Number, Positive, Settings
from distrl.exploration.noise import NoiseSettings


class DDPGSettings(Settings):
    batch_size: Annotated[Count, Field(le=2**20)] = 256
    """Steps drawn for an update.
    Default varies: with images 64.
    """
    updates_per_step: Annotated[Positive, Field(le=1000)] = 1.0
    """Over the steps of all actors. May be a fraction."""
    warmup_steps: Annotated[Integer, Field(ge=0, le=10**15)] = 1000
    """Steps with uniform actions and no updates."""
    rollout_length: Count = 16
    """Steps of each environment in a fragment."""

    replay_size: Count = 1_000_000
    """Observations held.
    Default varies: with images 100,000.
    """
    n_step: Annotated[Count, Field(le=100)] = 1
    """Rewards summed before the critic takes over. Above 1, [old steps are not drawn](ddpg.md#replay)."""
    prioritized: bool = False
    """Draws steps [by their error](ddpg.md#replay)."""
    priority_exponent: Fraction = 0.6
    """The power of its error that is a step's priority."""
    importance_exponent: Schedule = Schedule(start=0.4, end=1.0)
    """1 undoes the priorities' bias in full."""

    optimizer: Literal["adam", "sgd"] = "adam"
    """For the policy and the critics."""
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """The optimiser's step size.
    Default varies: with images from 0.0003.
    """
    critic_learning_rate: Schedule | None = None
    """The same for the critics.
    Default: `learning_rate`.
    """
    max_grad_norm: Positive | None = None
    """A longer gradient is scaled down to this."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """The share by which targets move towards their networks."""

    normalization: Literal["none", "batch", "layer"] = "none"
    """Of the dense layers; see [Network options](ddpg.md#network-options)."""
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The share of units dropped in a network that is being trained."""
    relu_bias: bool = False
    """max(x, b) with a learned b for each unit."""
    critic_towers: bool = False
    """State and action each get a first layer of their own."""
    critic_weight_norm: bool = False
    """The critic's output weights are a direction and a learned length."""

    noise: NoiseSettings = Field(default_factory=NoiseSettings)
    """The [exploration noise](#ddpgnoise)."""
    saturation_weight: NonNegative = 1e-3
    """Penalises a policy output beyond ±3, where tanh leaves no gradient.
    Default varies: for SAC 0.
    """

    critics: Annotated[Count, Field(le=10)] = 1
    """Targets take the lowest of their values.
    Default varies: for TD3 and SAC 2.
    """
    policy_delay: Annotated[Count, Field(le=100)] = 1
    """Updates of the critics for each of the policy.
    Default varies: for TD3 2.
    """
    target_noise: NonNegative = 0.0
    """The deviation of Gaussian noise on the target's action.
    Default varies: for TD3 0.2.
    """
    target_noise_clip: NonNegative = 0.5
    """Bound on that noise."""

    initial_temperature: Positive = 0.2
    """SAC's first weight on entropy, in the critics' [unit](ddpg.md#updates-and-steps)."""
    target_entropy: Number | None = None
    """What SAC's temperature steers towards.
    Default: minus the number of action values.
    """

    average_reward: bool = False
    """For a task that never ends; see [A known model](ddpg.md#a-known-model)."""
    model: Annotated[str, Field(pattern=r"^[^:]+:[^:]+$")] | None = None
    """The environment's step in torch, as `module:Class`; see [A known model](ddpg.md#a-known-model)."""
