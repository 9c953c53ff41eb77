"""The methods that a run has called on its environments, in order. Every new environment gets them again."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, RootModel, model_validator

from distrl.core import heartbeat
from distrl.core.arguments import UnsupportedValue, decoded, encoded
from distrl.core.errors import InputError
from distrl.envs.batched import BatchedSimulator
from distrl.envs.calls import EnvCall

MAX_CALLS = 1_000_000
MAX_HISTORY_BYTES = 2 << 20  # as JSON; all of it must fit the header of a message


class StoredCall(BaseModel):
    """A call with its arguments encoded, and how often in a row it was made."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    method: Annotated[str, Field(max_length=200)]
    args: list[JsonValue]
    keywords: dict[str, JsonValue]
    times: Annotated[int, Field(ge=1, le=MAX_CALLS)] = 1

    @staticmethod
    def of(method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "StoredCall":
        EnvCall(method)  # checks the name
        try:
            plain = {name: encoded(one) for name, one in kwargs.items()}
            call = StoredCall(method=method, args=list(map(encoded, args)), keywords=plain)
            json.dumps(call.model_dump(), ensure_ascii=False).encode()  # refuses lone surrogates
        except ValueError as error:
            reason = str(error).replace("a config", "a call") if isinstance(error, UnsupportedValue) else None
            raise InputError(
                f"The call of '{method[:200]}' is stored with the run, but "
                f"{reason or 'its name is too long, or a text in it is not valid Unicode'}."
            ) from None
        call.decoded()
        return call

    def decoded(self) -> EnvCall:
        try:
            kwargs = {name: decoded(one) for name, one in self.keywords.items()}
            return EnvCall(self.method, tuple(decoded(self.args)), kwargs)
        except UnsupportedValue as error:
            raise InputError(f"An argument of the call of {self.method!r} cannot be read: {error}.") from None

    def is_repeated_by(self, other: "StoredCall") -> bool:
        """Compared as text, since Python takes 1, 1.0 and True for equal."""
        return self.model_dump_json(exclude={"times"}) == other.model_dump_json(exclude={"times"})


class CallHistory(RootModel[tuple[StoredCall, ...]]):
    """No call is ever dropped, because only the environment knows whether a later one undoes it."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    root: tuple[StoredCall, ...] = ()

    @model_validator(mode="after")
    def _require_few(self) -> "CallHistory":
        if self.count > MAX_CALLS:
            raise ValueError(f"it has more than {MAX_CALLS:,} calls")
        return self

    @functools.cached_property
    def count(self) -> int:
        return sum(one.times for one in self.root)

    @property
    def methods(self) -> set[str]:
        return {one.method for one in self.root}

    def plus(self, more: Sequence[StoredCall]) -> "CallHistory":
        calls = list(self.root)
        for call in more:
            if calls and calls[-1].is_repeated_by(call):
                calls[-1] = call.model_copy(update={"times": calls[-1].times + call.times})
            else:
                calls.append(call)
        history = CallHistory.model_construct(tuple(calls))
        if history.count > MAX_CALLS or len(history.to_json()) > MAX_HISTORY_BYTES:
            raise InputError(
                f"A run keeps its calls for environments that start later, up to {MAX_CALLS:,} calls and "
                f"{MAX_HISTORY_BYTES >> 20} MiB, and this one would go beyond that. Call less often, and "
                "pass large data as the path of a file."
            )
        return history

    def between(self, start: int, stop: int = MAX_CALLS) -> "CallHistory":
        """The calls from number `start` up to `stop`, counted from 0 and with their repeats."""
        calls, first = [], 0
        for call in self.root:
            if (times := min(first + call.times, stop) - max(first, start)) > 0:
                calls.append(call if times == call.times else call.model_copy(update={"times": times}))
            first += call.times
        return CallHistory.model_construct(tuple(calls))

    def replay(self) -> Iterator[EnvCall]:
        for stored in self.root:
            call = stored.decoded()
            for _ in range(stored.times):
                heartbeat.beat()
                yield call

    def apply(self, env: Any) -> None:
        """Makes the calls on a new environment. It is reset first, as those in training were."""
        if isinstance(env, BatchedSimulator):  # which has reset it
            env = env.simulator
        elif self.root:
            env.reset(seed=0)
        for call in self.replay():
            call.apply(env)

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


NO_CALLS = CallHistory.model_construct(())
