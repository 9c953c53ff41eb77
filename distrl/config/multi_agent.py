"""The sections of a config that are for several agents: an entry of `policies`, and `opponents`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from distrl.core.parameters import MAX_OPPONENTS
from distrl.core.settings import Count, Fraction, Settings

MAX_POLICIES = 32
_MAX_PATTERNS = 4096

PolicyName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Patterns = Annotated[
    list[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]],
    Field(max_length=_MAX_PATTERNS),
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value),
]


class PolicySettings(Settings):
    """Any further keys replace the config's own for this policy."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    agents: Patterns = []  # noqa: RUF012 (pydantic copies it)
    """The names of its agents, in which `*` stands for any text. The list may stand in place of the section.
    Default: the agents that a policy of this name would have without `policies`, or the agent of this name.
    """
    init_from: Annotated[str, Field(min_length=1)] | None = None
    """A run or checkpoint whose weights and normaliser this policy starts from."""
    frozen: bool = False
    """The policy acts with the weights of `init_from`, and is not trained."""
    script: Annotated[str, Field(min_length=1)] | None = None
    """`random`, or a [function](agents.md#frozen-and-scripted-policies) as `module:name`, which acts in place
    of a network. From Python, it can also be a callable.
    """

    @property
    def is_trained(self) -> bool:
        return not (self.frozen or self.script)

    @property
    def own_keys(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _read_patterns(cls, value: Any) -> Any:
        return {"agents": value} if isinstance(value, str | list | int) else {} if value is None else value


class OpponentSettings(Settings):
    size: Annotated[Count, Field(le=MAX_OPPONENTS)] = 10
    """The number of past versions in the pool."""
    every: Count = 20_000
    """The number of steps after which the current version joins the pool."""
    current_share: Fraction = 0.8
    """The share of games that the current version plays against itself. The rest are against the pool."""
