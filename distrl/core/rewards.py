"""A named reward, as the `rewards` section of a config describes it."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from distrl.core.settings import Fraction, Number, Settings

MAX_SIGNALS = 16

SignalName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$")]


class Signal(Settings):
    """In a config, a number alone is the weight."""

    weight: Number | None = None
    """Of the signal's advantages in their sum.
    Default: 1, unless its connector says otherwise.
    """
    gamma: Fraction | None = None
    """The signal's own discount.
    Default: the run's.
    """
    episodic: bool | None = None
    """If false, a termination bootstraps like a time limit, so ending an episode forfeits nothing.
    Default: true, unless its connector says otherwise.
    """
    info: str | None = None
    """Its key in a step's info. Dots lead into nested dicts.
    Default: the signal's name.
    """

    @model_validator(mode="before")
    @classmethod
    def _read_weight_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Signal) else {} if value is None else {"weight": value}
