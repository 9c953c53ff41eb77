"""The base class of every config section, and the types of value that sections share."""

import contextlib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from distrl.core.arguments import encoded, exact_copy, within_limit


class Settings(BaseModel):
    """The base class of a config section: a frozen pydantic model that refuses unknown keys.

    Subclass it for your own algorithm, and give every field a default. Numbers must be finite. The types
    `Count`, `Positive`, `NonNegative`, `Fraction` and `Schedule` add the usual range checks.

    Example:
        ```python
        class A2CSettings(Settings):
            rollout_length: Count = 8
            gae_lambda: Fraction = 0.95
        ```
    """

    # In distrl's own sections, the string below a field is its entry in the config reference. There, a line
    # that starts with `Default:` replaces the field's default, and `Default varies:` is added to it.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def read_number(value: Any) -> Any:
    """Accept a number in quotes, as templates write them, and refuse true and false."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value) if value.isdigit() else float(value)
    return value


Integer = Annotated[int, BeforeValidator(read_number)]
Number = Annotated[float, BeforeValidator(read_number)]
Count = Annotated[Integer, Field(ge=1, le=10**15)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
# Keyword arguments for the user's code. They hold Python's values, and are encoded only when dumped.
Arguments = Annotated[
    dict[str, Annotated[Any, BeforeValidator(exact_copy)]],
    AfterValidator(within_limit),
    PlainSerializer(encoded),
]
