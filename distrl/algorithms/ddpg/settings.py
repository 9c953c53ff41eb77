"""The `ddpg` section of a config, which TD3 and SAC read too."""

from typing import Annotated, Literal

from pydantic import Field

from distrl.core.schedule import Schedule
from distrl.core.settings import Count, Fraction, Integer, NonNegative, Number, Positive, Settings
from distrl.exploration.noise import NoiseSettings


class DDPGSettings(Settings):
    batch_size: Annotated[Count, Field(le=2**20)] = 256
    updates_per_step: Annotated[Positive, Field(le=1000)] = 1.0
    warmup_steps: Annotated[Integer, Field(ge=0, le=10**15)] = 1000
    rollout_length: Count = 16

    replay_size: Count = 1_000_000
    n_step: Annotated[Count, Field(le=100)] = 1
    prioritized: bool = False
    priority_exponent: Fraction = 0.6
    importance_exponent: Schedule = Schedule(start=0.4, end=1.0)

    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Schedule = Schedule(start=1e-3, end=1e-4)
    critic_learning_rate: Schedule | None = None
    max_grad_norm: Positive | None = None
    tau: Annotated[Positive, Field(le=1)] = 0.005

    normalization: Literal["none", "batch", "layer"] = "none"
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    relu_bias: bool = False
    critic_towers: bool = False
    critic_weight_norm: bool = False

    noise: NoiseSettings = Field(default_factory=NoiseSettings)
    saturation_weight: NonNegative = 1e-3

    critics: Annotated[Count, Field(le=10)] = 1
    policy_delay: Annotated[Count, Field(le=100)] = 1
    target_noise: NonNegative = 0.0
    target_noise_clip: NonNegative = 0.5

    initial_temperature: Positive = 0.2
    target_entropy: Number | None = None

    average_reward: bool = False
    model: Annotated[str, Field(pattern=r"^[^:]+:[^:]+$")] | None = None
