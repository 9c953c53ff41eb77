"""What actors and the learner say to each other.

actor                     learner
hello       ------------>
            <------------ welcome      the config, the spaces, digests of the code and this actor's seeds
            <------------ memory       on the local socket: where to put the arrays that it sends
ready       ------------>              its environments are built
            <------------ calls        before a credit or an evaluation, any that the actor has not had
            <------------ opponent     before parameters that list it, a past version that the actor lacks
            <------------ parameters   before a credit, if the actor's are not the newest
            <------------ credit       the right to send one fragment
episodes    ------------>              with `record`, the steps of the fragment that follows
fragment    ------------>
            <------------ evaluate     a policy, and the episodes to play with it
evaluation  ------------>              their return without noise, or the result of a match
failure     ------------>              its environment raised; the actor ends
            <------------ heartbeat    fails to send once the actor is gone
            <------------ finish       the run is over
            <------------ refusal      the actor cannot take part
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from distrl.core.episode_stats import MatchResult
from distrl.core.errors import ProtocolError
from distrl.core.fragment import Fragment
from distrl.core.parameters import Parameters, PastVersion, Weights, prefixed, section
from distrl.core.printing import printable
from distrl.core.specs import Arrays
from distrl.transport.wire import Message, is_shape

_MAX_SECONDS, _LARGEST_RETURN = 1e9, 1e100
_MAX_COUNT = 2**31  # of episodes, actors and the like
_NUMBERS = (float, int)
_LONGEST_FAILURE, _LONGEST_REASON = 20_000, 1000  # in characters

READY, HEARTBEAT, FINISH = Message("ready"), Message("heartbeat"), Message("finish")


class Hello(NamedTuple):
    name: str  # for the learner's log

    def to_message(self) -> Message:
        return Message("hello", self._asdict())

    @staticmethod
    def from_message(message: Message) -> "Hello":
        return Hello(message.get("name", str))


class ModuleDigest(NamedTuple):
    """One of the user's modules, as the learner found it."""

    module: str
    content: str  # the digest of its file
    names: list[str]  # of the definitions that the run uses
    used: str  # the digest of those, and of the statements that always run


@dataclass(frozen=True)
class Welcome:
    config: dict[str, Any]
    spaces: dict[str, Any]
    number: int
    first_seed: int  # the actor's environments take this seed and the following ones
    seat: int  # the lowest number that no other actor holds
    code: Sequence[ModuleDigest] = ()

    def to_message(self) -> Message:
        return Message("welcome", asdict(self))

    @staticmethod
    def from_message(message: Message) -> "Welcome":
        get = message.get
        number, first_seed, seat = (_count(message, name) for name in ("number", "first_seed", "seat"))
        code = list(map(_module_digest, get("code", list)))
        return Welcome(get("config", dict), get("spaces", dict), number, first_seed, seat, code)


def _count(message: Message, name: str, least: int = 0, most: int = _MAX_COUNT) -> int:
    if not least <= (number := message.get(name, int)) < most:
        raise ProtocolError(f"the {name!r} of a {message.kind!r} message is out of range")
    return number


def _module_digest(fields: Any) -> ModuleDigest:
    match fields:
        case [str(), str(), list(names), str()] if all(type(name) is str for name in names):
            return ModuleDigest(*fields)
    raise ProtocolError("a welcome's digests are malformed")


class Credit(NamedTuple):
    number: int

    def to_message(self) -> Message:
        return Message("credit", self._asdict())

    @staticmethod
    def from_message(message: Message) -> "Credit":
        return Credit(message.get("number", int))


class Delivery(NamedTuple):
    """A fragment, the credit it spends, and what the actor noted while making it."""

    credit: int
    fragment: Fragment
    seconds: dict[str, float]  # by phase
    info: dict[str, tuple[float, float]]  # name: sum, count
    info_overflowed: bool
    final_info: Mapping[str, tuple[float, float]] = {}  # like `info`, of the steps that ended an episode

    def to_message(self) -> Message:
        fields = self._asdict()
        fields["version"] = fields.pop("fragment").version
        arrays = self.fragment.arrays | prefixed("tallies", self.fragment.tallies)
        for name, own in self.fragment.policies.items():
            arrays |= prefixed(f"policies/{name}", own.arrays)
        return Message("fragment", fields, arrays)

    @staticmethod
    def from_message(message: Message, source: int = 0) -> "Delivery":
        seconds, info, final_info = (message.get(name, dict) for name in ("seconds", "info", "final_info"))
        for name, number in seconds.items():
            if not (type(name) is str and type(number) in _NUMBERS and 0 <= number < _MAX_SECONDS):
                raise ProtocolError("a fragment's timings are malformed or out of range")
        for name, pair in (*info.items(), *final_info.items()):
            if not (type(name) is str and type(pair) is list and len(pair) == 2):
                raise ProtocolError("a fragment's info is malformed")
            if not all(type(number) in _NUMBERS and math.isfinite(number) for number in pair):
                raise ProtocolError("a fragment's info is not of finite numbers")
            if pair[1] < 1:
                raise ProtocolError("a fragment's info has a count below 1")
        return Delivery(
            message.get("credit", int),
            _read_fragment(message.get("version", int), message.arrays, source),
            seconds,
            info,
            message.get("info_overflowed", bool),
            final_info,
        )


def _read_fragment(version: int, arrays: Arrays, source: int) -> Fragment:
    own = {name: one for name, one in arrays.items() if not name.startswith(("policies/", "tallies/"))}
    if len(own) == len(arrays):
        return Fragment(version, own, source)
    inner = section("policies", arrays)
    names = dict.fromkeys(name.partition("/")[0] for name in inner)
    policies = {name: Fragment(version, section(name, inner), source) for name in names}
    return Fragment(version, own, source, policies=policies, tallies=section("tallies", arrays))


class EvalRequest(NamedTuple):
    parameters: Parameters
    first_seed: int
    episodes: int
    max_steps: int  # of an episode, if the environment declares no time limit

    def to_message(self, number: int) -> Message:
        """The answer repeats `number`."""
        fields = self._asdict()
        policy = parameters_message(replace(fields.pop("parameters"), opponents=()))
        return Message("evaluate", {**policy.fields, **fields, "number": number}, policy.arrays)

    @staticmethod
    def from_message(message: Message) -> "tuple[int, EvalRequest]":
        first_seed, max_steps = (_count(message, name, most=2**63) for name in ("first_seed", "max_steps"))
        numbers = first_seed, _count(message, "episodes", least=1), max_steps
        return message.get("number", int), EvalRequest(read_parameters(message), *numbers)


class EvalResult(NamedTuple):
    episodes: int
    mean_return: float
    std_return: float
    cut_at: int  # the steps after which episodes were cut off; 0 if none was
    tally: MatchResult | None  # of a game
    success_rate: float | None = None  # if the environment reports success

    def to_message(self, number: int) -> Message:
        return Message("evaluation", self._asdict() | {"tally": list(self.tally or ()), "number": number})

    @staticmethod
    def from_message(message: Message) -> "tuple[int, EvalResult]":
        get = message.get
        episodes, mean, std = get("episodes", int), get("mean_return", float), get("std_return", float)
        if not (0 < episodes < _MAX_COUNT and abs(mean) < _LARGEST_RETURN and 0 <= std < _LARGEST_RETURN):
            raise ProtocolError("an evaluation's figures are out of range")
        if (counts := get("tally", list)) and not (
            len(counts) == 3 and all(type(n) is int and n >= 0 for n in counts) and any(counts)
        ):
            raise ProtocolError("an evaluation's tally is not of wins, draws and losses")
        tally = MatchResult(*counts) if counts else None
        rate = message.fields.get("success_rate")
        if not (rate is None or (type(rate) is float and 0 <= rate <= 1)):
            raise ProtocolError("an evaluation's success rate is not between 0 and 1")
        cut_at = _count(message, "cut_at", most=2**63)
        return get("number", int), EvalResult(episodes, mean, std, cut_at, tally, rate)


class Failure(NamedTuple):
    text: str

    def to_message(self) -> Message:
        """As bytes, since a traceback may hold what is not UTF-8. Its end says the most."""
        return Message("failure", {"text": self.text[-_LONGEST_FAILURE:].encode(errors="replace")})

    @staticmethod
    def from_message(message: Message) -> "Failure":
        lines = message.get("text", bytes).decode(errors="replace")[-_LONGEST_FAILURE:].split("\n")
        return Failure("\n".join(map(printable, lines)))


class Refusal(NamedTuple):
    reason: str

    def to_message(self) -> Message:
        return Message("refusal", {"reason": self.reason[:_LONGEST_REASON]})

    @staticmethod
    def from_message(message: Message) -> "Refusal":
        return Refusal(printable(message.get("reason", str)[:_LONGEST_REASON]))


def memory_message(path: str) -> Message:
    return Message("memory", {"path": path})


def calls_message(calls: bytes) -> Message:
    """`calls` is JSON, as a checkpoint has it."""
    return Message("calls", {"calls": calls})


def episodes_message(chunk: Arrays) -> Message:
    return Message("episodes", {}, chunk)


def opponent_message(parameters: Parameters) -> Message:
    policy = parameters_message(parameters)
    return Message("opponent", policy.fields, policy.arrays)


def parameters_message(parameters: Parameters) -> Message:
    """It only lists the opponents, each of which has a message of its own."""
    fields: dict[str, Any] = {"version": parameters.version, "layout": parameters.weights.layout}
    if parameters.opponents:
        fields["opponents"] = [[one.parameters.version, one.share] for one in parameters.opponents]
    arrays = {"weights": parameters.weights.flat, **prefixed("statistics", parameters.statistics)}
    return Message("parameters", fields, arrays)


def read_parameters(message: Message, past: Mapping[int, Parameters] = {}) -> Parameters:
    """`past` has the opponents that came before it, by version."""
    if "weights" not in message.arrays:
        raise ProtocolError("a 'parameters' message lacks its weights")
    flat, layout = message.arrays["weights"], message.get("layout", dict)
    is_plain = flat.ndim == 1 and all(type(shape) is list and is_shape(shape) for shape in layout.values())
    if not (is_plain and sum(map(math.prod, layout.values())) == flat.size):
        raise ProtocolError("a policy's weights do not fit their layout")
    version = _count(message, "version", most=2**63)
    listed = message.get("opponents", list) if "opponents" in message.fields else []
    opponents = tuple(_past_version(one, past) for one in listed)
    return Parameters(version, Weights(flat, layout), section("statistics", message.arrays), opponents)


def _past_version(listed: Any, past: Mapping[int, Parameters]) -> PastVersion:
    match listed:
        case [int(version), float(share)] if version in past and 0 < share <= 1:
            return PastVersion(past[version], share)
    raise ProtocolError("a policy's opponents are malformed, or were never sent")
