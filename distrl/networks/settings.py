"""The `network` section of a config."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from distrl.core.settings import Arguments, Count, Integer, Settings

Activation = Literal["tanh", "relu", "swish", "elu"]
Initializer = Literal["orthogonal", "variance_scaling"]
Width = Annotated[Count, Field(le=16384)]

IMAGE_ENCODERS = ("simple", "nature_cnn", "resnet", "board")
NORM_EPSILON = 1e-5


class NetworkSettings(Settings):
    hidden: Annotated[tuple[Width, ...], Field(max_length=32)] = (64, 64)
    """Sizes of the dense layers.
    Default varies: with an encoder and images `[256]`.
    """
    activation: Activation = "tanh"
    """After each dense layer but the last.
    Default varies: with an encoder and images `relu`.
    """
    initializer: Initializer = "orthogonal"
    """How the first weights are drawn."""
    shared: bool = False
    """One stream for the policy and the critic.
    Default varies: with an encoder and images true.
    """
    memory: Annotated[Integer, Field(ge=0, le=4096)] = 0
    """Size of the [LSTM](networks.md#memory); 0 for none."""
    encoder: str = "none"
    """`simple`, `nature_cnn`, `resnet`, [`board`](networks.md#boards-and-small-grids), `none`, or
    [your own](networks.md#your-own-encoder) as `module:Class`.
    Default: to [suit the images](networks.md#images).
    """
    encoder_width: Width = 256
    """Features that an image encoder gives for each image, and for the vector."""
    blocks: Annotated[Count, Field(le=64)] = 4
    """Residual blocks of the encoder `board`."""
    channels: Annotated[Count, Field(le=1024)] = 64
    """Of each of its convolutions."""
    board_shape: tuple[Width, Width, Width] | None = None
    """Planes, rows and columns of a board that the observation's vector starts with, for that encoder.
    Default: a game's own.
    """
    encoder_args: Arguments = Field(default_factory=dict)
    """Keyword arguments for your own encoder."""

    @property
    def convolves(self) -> bool:
        return self.encoder in IMAGE_ENCODERS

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
