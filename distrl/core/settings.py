"""The base of every config section, and the number types that sections share."""

import contextlib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from distrl.core.arguments import encoded, exact_copy, within_limit


class Settings(BaseModel):
    """The text below each of our own fields is its meaning in the config reference; `make docs` copies it.

    A line that starts with `Default:` stands there in place of the field's default, and one that starts with
    `Default varies:` beside it.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def read_number(value: Any) -> Any:
    """Takes a number in quotes, as templates write them, and refuses true and false."""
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
