"""The `network` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from distrl.core.settings import Count, Integer, Settings

Activation = Literal["tanh", "relu", "swish", "elu"]
Initializer = Literal["orthogonal", "variance_scaling"]
Width = Annotated[Count, Field(le=16384)]

IMAGE_ENCODERS = ("simple", "nature_cnn", "resnet")
NORM_EPSILON = 1e-5


class NetworkSettings(Settings):
    hidden: Annotated[tuple[Width, ...], Field(max_length=32)] = (64, 64)
    activation: Activation = "tanh"
    initializer: Initializer = "orthogonal"
    shared: bool = False
    memory: Annotated[Integer, Field(ge=0, le=4096)] = 0
    encoder: str = "none"
    encoder_width: Width = 256
    encoder_args: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def has_own_encoder(self) -> bool:
        return ":" in self.encoder

    @field_validator("memory", "encoder", mode="before")
    @classmethod
    def _read_null(cls, value: Any, field: Any) -> Any:
        return cls.model_fields[field.field_name].default if value is None else value

    @field_validator("encoder")
    @classmethod
    def _check_encoder(cls, name: str) -> str:
        known = (*IMAGE_ENCODERS, "none")
        if name not in known and ":" not in name:
            raise ValueError(f"should be {', '.join(known)} or module:Class")
        return name
