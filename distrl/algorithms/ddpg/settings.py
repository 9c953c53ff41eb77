"""The `ddpg` section of a config, which TD3 and SAC read too."""

from typing import Annotated, Literal

from pydantic import Field

from distrl.algorithms.off_policy.settings import OffPolicySettings
from distrl.core.settings import Count, Fraction, NonNegative, Number, Positive, Schedule, Settings
from distrl.exploration.noise import NoiseSettings


class ContinuingSettings(Settings):
    """What SAC uses [until an episode has terminated](ddpg.md#tasks-that-never-terminate)."""

    pessimism: Annotated[Number, Field(ge=-1, le=1)] = 1.0
    """How the critics' values are combined. 1 takes the lowest and 0 their mean. Below 0, actions on which
    they disagree are preferred.
    """
    entropy_change: Annotated[Number, Field(ge=-100, le=100)] = 0.0
    """This is added to `target_entropy` once for each action value."""
    early_entropy: Annotated[NonNegative, Field(le=100)] = 0.0
    """This is added as well at the start of a run, and falls linearly to 0 over its `steps`. The target can
    only be reached while it is below 0.69 for each action value, which is the entropy of uniform actions.
    """

    def entropy_change_at(self, progress: float) -> float:
        return self.entropy_change + self.early_entropy * (1 - min(progress, 1.0))


class DDPGSettings(OffPolicySettings):
    adjustable_keys = (
        *OffPolicySettings.adjustable_keys,
        *("learning_rate", "critic_learning_rate", "max_grad_norm", "tau", "dropout", "saturation_weight"),
        *("policy_delay", "target_noise", "target_noise_clip", "target_entropy", "centering"),
        "correlation_time",
        *(f"noise.{key}" for key in ("sigma", "mean", "theta", "dt", "start", "ladder")),
    )
    network_keys = (
        "normalization",
        "fixed_norms",
        "relu_bias",
        "critic_towers",
        "critic_weight_norm",
        "critic_gain",
        "action_gain",
        "critics",
    )

    optimizer: Literal["adam", "sgd"] = "adam"
    """The optimiser of the policy and the critics."""
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    """The optimiser's learning rate.
    Default varies: with images from 0.0003, [for SAC](ddpg.md#sacs-defaults) from 0.002.
    """
    critic_learning_rate: Schedule | None = None
    """A separate learning rate for the critics.
    Default: `learning_rate`.
    """
    max_grad_norm: Positive | None = None
    """A gradient with a larger norm is scaled down to this norm."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """The fraction by which the target networks move towards the trained ones after each policy update.
    Default varies: [for SAC](ddpg.md#sacs-defaults) 0.04.
    """
    centering: Fraction = 0.0
    """The share of a batch's mean TD error that [goes into the critics' biases](ddpg.md#centred-values).
    Default varies: [for SAC](ddpg.md#sacs-defaults) 0.05.
    """

    normalization: Literal["none", "batch", "layer"] = "none"
    """The normalisation in the dense layers. See [Network options](ddpg.md#network-options).
    Default varies: [for SAC](ddpg.md#sacs-defaults) and with `demonstrations`, `layer`.
    """
    fixed_norms: bool = False
    """Scale each hidden unit's weights back to a fixed norm after every update.
    Default varies: [for SAC](ddpg.md#sacs-defaults) true.
    """
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The fraction of hidden units that are dropped while a network is trained."""
    relu_bias: bool = False
    """Use max(x, b) as the activation, with a learned b for each unit."""
    critic_towers: bool = False
    """Give the state and the action separate first layers in the critic."""
    critic_weight_norm: bool = False
    """Apply weight normalisation to the critic's output layer, so that it learns a direction and a length."""
    action_gain: Annotated[Number, Field(ge=0.001, le=1000)] = 1.0
    """Actions are multiplied by this where they enter a critic.
    Default varies: [for SAC](ddpg.md#sacs-defaults) it grows with the size of the observation.
    """
    critic_gain: Annotated[Number, Field(ge=0.001, le=1000)] = 1.0
    """The critics' outputs are multiplied by this, so that each update changes them more.
    Default varies: [for SAC](ddpg.md#sacs-defaults) 4.
    """

    noise: NoiseSettings = Field(default_factory=NoiseSettings)
    """The [exploration noise](#ddpgnoise) of DDPG and TD3."""
    saturation_weight: NonNegative = 1e-3
    """The weight of a penalty on policy outputs beyond ±3, where tanh has almost no gradient.
    Default varies: for SAC 0.
    """

    critics: Annotated[Count, Field(le=10)] = 1
    """The number of critics. The target uses the lowest of their values.
    Default varies: for TD3 and SAC 2.
    """
    policy_delay: Annotated[Count, Field(le=100)] = 1
    """The number of critic updates for each policy update.
    Default varies: for TD3 and [for SAC](ddpg.md#sacs-defaults) 2.
    """
    target_noise: NonNegative = 0.0
    """The standard deviation of the Gaussian noise that is added to the target policy's action.
    Default varies: for TD3 0.2.
    """
    target_noise_clip: NonNegative = 0.5
    """The target noise is clipped to plus or minus this value."""

    initial_temperature: Positive = 0.2
    """SAC's initial weight on entropy, in the [unit of the critics](ddpg.md#updates-and-steps).
    Default varies: [without an encoder](ddpg.md#sacs-defaults) 0.05.
    """
    target_entropy: Number | None = None
    """The entropy that SAC adjusts its temperature to reach.
    Default: minus the number of action values, or [without an encoder](ddpg.md#sacs-defaults) half of that.
    """
    correlation_time: Annotated[NonNegative, Field(le=10_000)] = 0.0
    """For how many steps SAC's noise [stays correlated](ddpg.md#exploration). With 0, each step's noise is
    independent.
    """
    continuing: ContinuingSettings = Field(default_factory=ContinuingSettings)
    """SAC's [settings for a task that never terminates](#ddpgcontinuing)."""

    average_reward: bool = False
    """Maximise the average reward per step, for a task that never ends. See [A known
    model](ddpg.md#a-known-model).
    """
    model: Annotated[str, Field(pattern=r"^[^:]+:[^:]+$")] | None = None
    """A torch module that computes the environment's step, as `module:Class`. See [A known
    model](ddpg.md#a-known-model).
    """
