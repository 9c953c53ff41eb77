"""Validates a user's keys into a `Config`, or explains each wrong key."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel, ValidationError

from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config, config_type
from distrl.config.sources import UserConfig
from distrl.core.errors import InputError, suggest
from distrl.core.rewards import RewardSignal
from distrl.core.views import View
from distrl.telemetry.catalog import is_available_name

_MAX_PROBLEMS = 10
_FREE_FORM = (
    ("env_args",),
    ("network", "encoder_args"),
    ("wrappers",),
    ("connectors",),
    ("action_connectors",),
)
_ENTRIES: dict[str, type[BaseModel]] = {"views": View, "rewards": RewardSignal}
_MESSAGES = {
    "tuple_type": "should be a list, such as [64, 64]",
    "list_type": "should be a list",
    "string_pattern_mismatch": "should be a name of up to 64 letters, digits, _ and -",
    "dict_type": "should be a section of keys",
    "model_type": "should be a section of keys",
    "int_parsing": "should be a whole number",
    "int_from_float": "should be a whole number",
    "float_parsing": "should be a number, with a point for decimals",
    "bool_parsing": "should be true or false",
    "invalid-json-value": "should be a number, text, true, false, null, or a list or section of those",
}


def validate(given: UserConfig) -> Config:
    algorithm = given.keys.get("algorithm", Config.model_fields["algorithm"].default)
    if isinstance(algorithm, str) and ":" in algorithm:
        try:
            _require_free_names(algorithm)
        except InputError as error:
            raise type(error)(f"{given.origin_of('algorithm')}{error}") from None
    elif not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise InputError(
            f"{given.origin_of('algorithm')}algorithm is {reprlib.repr(algorithm)}, but should be one of: "
            f"{', '.join(ALGORITHMS)}, or your own as module:Class."
            f"{suggest(str(algorithm).lower(), ALGORITHMS)}"
        )
    model = config_type(algorithm)
    # A section whose lines are all commented out reads as null.
    keys = {
        key: value for key, value in given.keys.items() if value is not None or key not in _sections(model)
    }
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        problems = [_explain(problem, model, given) for problem in error.errors()[:_MAX_PROBLEMS]]
        raise InputError("\n".join(problems)) from None


def _require_free_names(algorithm: str) -> None:
    """Refuse a user's algorithm whose section or metrics clash with distrl's own names."""
    section, metrics = ALGORITHMS[algorithm].section, ALGORITHMS[algorithm].metrics
    taken = {*dir(Config), *Config.model_fields, *(one.section for one in ALGORITHMS.values())}
    rule = "up to 64 small letters, digits and _"
    if section in taken or not re.fullmatch(r"(?!model_)[a-z][a-z0-9_]{0,63}", section):
        raise InputError(
            f"algorithm '{algorithm}' has the section {section!r}. Give it a name of {rule} that a config "
            "does not use yet."
        )
    for key in metrics:
        if not is_available_name(key):
            raise InputError(
                f"algorithm '{algorithm}' has the metric {key!r}. Give it a name of {rule} that the runtime "
                "does not report."
            )


def _explain(problem: Mapping[str, Any], model: type[Config], given: UserConfig) -> str:
    # Below an argument's name, pydantic's location lists the types it tried.
    depth = next((len(head) + 1 for head in _FREE_FORM if problem["loc"][: len(head)] == head), None)
    location = [part for part in problem["loc"][:depth] if part != "[key]"]
    key, value = ".".join(map(str, location)), problem["input"]
    origin = given.origin_of(key)
    if problem["type"] == "missing":
        example = ", such as env=CartPole-v1" if key == "env" else ""
        return f"{origin}{key} is missing. Set it{example}."
    if problem["type"] == "extra_forbidden":
        while isinstance(value, Mapping) and len(value) == 1:
            ((inner, value),) = value.items()
            key += f".{inner}"
        if algorithms := [name for name, one in ALGORITHMS.items() if [one.section] == location]:
            return f"{origin}{key} is for algorithm={' or '.join(algorithms)}. Set that, or remove the key."
        if entry := _ENTRIES.get(location[0] if len(location) == 3 else ""):
            return f"{origin}unknown key '{key}'. The keys there are: {', '.join(entry.model_fields)}."
        return f"{origin}unknown key '{key}'.{_nearest_key(key, model)}"
    if key == "version":
        return f"{origin}version is {reprlib.repr(value)}, but this distrl reads only 1 and 2. Upgrade it."
    expected = _MESSAGES.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    expected = expected.removeprefix("Input ")
    found = "empty" if value is None else reprlib.repr(value)
    return f"{origin}{key} is {found}, but {expected[0].lower()}{expected[1:]}."


def _nearest_key(key: str, model: type[Config]) -> str:
    """Compares last parts as well as whole keys, to find a name that is in the wrong section."""

    def similarity(known: str) -> float:
        wholes, lasts = (key.lower(), known), (key.lower().rpartition(".")[2], known.rpartition(".")[2])
        return max(SequenceMatcher(None, *wholes).ratio(), 0.95 * SequenceMatcher(None, *lasts).ratio())

    sections = _sections(model) if "." in key else ()  # a key within a section is not a misspelt section
    nearest = max((known for known in _keys(model) if known not in sections), key=similarity)
    return (
        f" Did you mean '{nearest}'?" if similarity(nearest) >= 0.6 else " `distrl check` prints every key."
    )


def _sections(model: type[Config]) -> set[str]:
    return {name for name, field in model.model_fields.items() if field.default_factory}


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}"
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
