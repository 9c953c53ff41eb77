"""Rewrites the tables of config.md from the settings. Run it as `python -m docs.generate_config`."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from distrl.algorithms import ALGORITHMS
from distrl.config.schema import MOVABLE_KEYS, Config
from distrl.core.settings import Schedule

PAGE = Path(__file__).parent / "reference/config.md"

_TABLE = re.compile(r"(<!-- keys: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PLAIN_TYPES = {bool: "boolean", str: "text", NoneType: "null", Schedule: "schedule"}
_ENDLESS = 10**15  # a bound that only keeps a number from overflowing

Keys = dict[str, tuple[FieldInfo, str]]  # name: its field, and the text below it


def tables() -> dict[str, Keys]:
    """Every key, by its section. The top level is split into `experiment` and `movable`."""
    top = _keys(Config)
    found = {
        "experiment": {name: key for name, key in top.items() if name not in MOVABLE_KEYS},
        "movable": {name: key for name, key in top.items() if name in MOVABLE_KEYS},
    }
    sections = {name: field.annotation for name, field in Config.model_fields.items()}
    for name, annotation in (
        sections | {one.section: one.settings_type for one in ALGORITHMS.values()}
    ).items():
        found |= _sections(name, annotation)
    return found


def rewritten(page: str) -> str:
    known, marked = tables(), [section for _, section, _ in _TABLE.findall(page)]
    if sorted(marked) != sorted(known):
        raise ValueError(f"{PAGE.name} needs one `<!-- keys: NAME -->` for each of {', '.join(known)}.")
    return _TABLE.sub(lambda match: match[1] + _table(match[2], known[match[2]]) + match[3], page)


def _sections(name: str, annotation: Any) -> Iterator[tuple[str, Keys]]:
    if _is_section(annotation):
        yield name, _keys(annotation)
        for inner, field in annotation.model_fields.items():
            yield from _sections(f"{name}.{inner}", field.annotation)
    else:
        for argument in get_args(annotation):
            yield from _sections(name, argument)


def _is_section(annotation: Any) -> bool:
    is_class = get_origin(annotation) is None and isinstance(annotation, type)
    return is_class and issubclass(annotation, BaseModel) and annotation is not Schedule


def _keys(model: type[BaseModel]) -> Keys:
    """Python drops the text below a field, so it costs a run nothing, and is read here from the source."""
    texts = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                texts[field.target.id] = " ".join(ast.literal_eval(below.value).split())
    return {name: (field, texts.get(name, "")) for name, field in model.model_fields.items()}


def _table(section: str, keys: Keys) -> str:
    rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for name, (field, text) in keys.items():
        text, _, stated = _linked(text).partition("Default: ")
        meaning, _, variation = text.partition("Default varies: ")
        if not meaning:
            raise ValueError(f"'{name}' of {section} has no meaning. Write one in a string below its field.")
        default = stated or "; ".join(filter(None, (_default(field), variation)))
        cells = f"`{name}`", _values(field.annotation, field.metadata), default, meaning.strip()
        rows.append(f"| {' | '.join(cell.removesuffix('.') for cell in cells)} |")
    return "\n" + "\n".join(rows) + "\n\n"


def _linked(text: str) -> str:
    """A field's text names a page by its file name alone, so that the source need not know the folders."""
    folders = {page.name: page.parent.name for page in PAGE.parents[1].glob("*/*.md")}
    return re.sub(r"\]\(([\w-]+\.md)", lambda link: f"](../{folders[link[1]]}/{link[1]}", text)


def _default(field: FieldInfo) -> str:
    if field.is_required() or _is_section(field.annotation):
        return ""
    value = field.get_default(call_default_factory=True)
    value = value.model_dump() if isinstance(value, Schedule) else value
    return f"`{_yaml(value)}`" if isinstance(value, str | dict | list | tuple) else _yaml(value)


def _yaml(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case int() | float():
            return f"{int(value):,}" if value == int(value) else f"{value:g}"
        case dict():
            return "{" + ", ".join(f"{key}: {_yaml(one)}" for key, one in value.items()) + "}"
        case list() | tuple():
            return f"[{', '.join(map(_yaml, value))}]"
    return str(value)


def _values(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _values(arguments[0], [*arguments[1:], *constraints])
    if origin in (Union, UnionType):
        return " or ".join(_values(one, constraints) for one in arguments)
    if origin is Literal:
        return ", ".join(f"`{one}`" for one in arguments)
    limits = _limits(constraints)
    most = f" of up to {limits['max_length']}" if "max_length" in limits else ""
    if origin is tuple:
        return f"list{most} ({_values(arguments[0])})"
    if origin in (list, dict):
        return ("list" if origin is list else "mapping") + most
    if annotation in (int, float):
        return ("integer" if annotation is int else "number") + _span(limits)
    return "section" if _is_section(annotation) else _PLAIN_TYPES[annotation]


def _limits(constraints: Iterable[Any]) -> dict[str, float]:
    """A later one narrows an earlier one."""
    limits = {}
    for one in constraints:
        if isinstance(one, FieldInfo):
            limits |= _limits(one.metadata)
        else:
            limits |= {
                at: getattr(one, at) for at in ("ge", "gt", "le", "lt", "max_length") if hasattr(one, at)
            }
    return limits


def _span(limits: dict[str, float]) -> str:
    shown = {name: _yaml(bound) for name, bound in limits.items() if bound < _ENDLESS}
    low, high = (
        next((name for name in side if name in shown), None) for side in (("ge", "gt"), ("le", "lt"))
    )
    if (low, high) == ("ge", "le"):
        return f" {shown['ge']} to {shown['le']}"
    signs = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
    return ",".join(f" {signs[name]} {shown[name]}" for name in (low, high) if name)


if __name__ == "__main__":
    try:
        PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
    except ValueError as error:
        sys.exit(str(error))
