"""YAML as people write configs: `3e-4` is a number, a key may not repeat, and a date is only text."""

import codecs
import contextlib
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from distrl.core.errors import InputError

MAX_FILE_BYTES = 1 << 20
_MAX_VALUES = 100_000  # after aliases are expanded
_MAX_DEPTH = 32
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(
    r"[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))\Z"
)
_NUMBER_STARTS = list("-+.0123456789")
# Text pasted from a web page brings no-break spaces where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"(?m)^[- \xa0]+|:\xa0+|,\xa0+(?=[\[\d])")
_FENCED = re.compile(r"\A(\s*)```\w*(.*\n)```\s*\Z", re.DOTALL)  # copied whole from Markdown
_TAB_WIDTHS = (2, 4, 8)
_FIXES = {"\\t": " Indent with spaces, not tabs.", "'`'": " Remove Markdown's backticks."}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.replace("_", "").lower()
        if text.lstrip("-+").isdigit():
            return int(text)
        number = float(text.replace(".inf", "inf").replace(".nan", "nan"))
        return int(number) if "e" in text and number.is_integer() and abs(number) <= 2**53 else number


class _Dumper(yaml.SafeDumper):
    def represent_list(self, values: Any) -> yaml.SequenceNode:
        return self.represent_sequence(f"{_TAG}seq", values, flow_style=True)


_Loader.add_implicit_resolver("!number", _NUMBER, _NUMBER_STARTS)
_Loader.add_constructor("!number", _Loader.construct_number)
_Dumper.add_implicit_resolver(f"{_TAG}float", _NUMBER, _NUMBER_STARTS)  # so that the text '1e6' gets quotes
_Dumper.add_representer(list, _Dumper.represent_list)


def read(path: Path, name: str) -> Any:
    """`name` is the path as the user wrote it."""
    text = _PASTED_SPACES.sub(lambda run: run[0].replace("\xa0", " "), _text(path, name))
    text = _FENCED.sub(r"\1\2", text)
    try:
        return parse(text, name)
    except InputError:
        # YAML forbids indenting with tabs, but most such files mean the same whatever a tab's width.
        readings = _readings_of_tabs(text, name) if "\t" in text else []
        if readings and all(one == readings[0] for one in readings):
            return readings[0]
        raise


def parse(text: str, origin: str) -> Any:
    """`origin` names the file or argument in errors."""
    try:
        documents = [one for one in yaml.load_all(text, _Loader) if one is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        fix = next((fix for sign, fix in _FIXES.items() if sign in str(error.problem)), "")
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.{fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise InputError(f"{origin} holds {len(documents)} YAML documents. Keep one.")
    _require_bounded(documents, origin)
    return documents[0] if documents else None


def split_values(text: str) -> list[str]:
    """`1,[2,3],'a,b'` has three. Text that is no such row of values stays whole."""
    row = f"[{text}]"
    try:
        root = yaml.compose(row, _Loader)
    except (yaml.YAMLError, RecursionError):
        return [text]
    if not isinstance(root, yaml.SequenceNode) or len(root.value) < 2:
        return [text]
    return [row[node.start_mark.index : node.end_mark.index] for node in root.value]


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _readings_of_tabs(text: str, name: str) -> list[Any]:
    readings, pieces = [], re.split(r"(?m)^([ \t]+)", text)  # every second piece is an indent
    for width in _TAB_WIDTHS:
        spaced = (piece.expandtabs(width) if place % 2 else piece for place, piece in enumerate(pieces))
        with contextlib.suppress(InputError):
            readings.append(parse("".join(spaced), name))
    return readings


def _text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a YAML file.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    raise InputError(f"{name} is not text. Save it as UTF-8.")


def _require_bounded(level: list[Any], origin: str) -> None:
    """Aliases can make a few lines stand for an enormous or endless value."""
    values = 0
    for _ in range(_MAX_DEPTH):
        groups = [
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        ]
        values += sum(map(len, groups))
        if values > _MAX_VALUES:
            break
        if not (level := [value for group in groups for value in group]):
            return
    raise InputError(
        f"{origin} has more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels. Make it smaller."
    )
