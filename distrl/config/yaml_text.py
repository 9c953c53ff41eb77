"""YAML as people write configs: `3e-4` is a number, a key may not repeat, and a date is only text.

`None` and `(3, 3)` are what they are in Python.
"""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from distrl.core.arguments import Typed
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
# A text in quotes where a value starts, a comment, or a sign that nests or separates values.
_SIGN = re.compile(r"""(?:^|(?<=[,:(\[{]))\s*(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")| #.*|[,()\[\]{}]""")
_VALUE_END = re.compile(r"[ \t]*([\r\n\0,\]}]|:\s|[ \t]#)")
_FIXES = {"\\t": " Indent with spaces, not tabs.", "'`'": " Remove Markdown's backticks."}


class _FirstLoader(yaml.SafeLoader):
    """For files of version 1, where `None` and `(3, 3)` are text."""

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


class _Loader(_FirstLoader):
    def scan_plain(self) -> yaml.ScalarToken:
        """YAML would end a tuple at its first comma, if it is within brackets."""
        if self.peek() == "(" and (text := _leading_tuple(self.buffer, self.pointer)):
            start = self.get_mark()
            self.forward(len(text))
            return yaml.ScalarToken(text, False, start, self.get_mark(), style="(")
        token: yaml.ScalarToken = super().scan_plain()
        return token

    def construct_text(self, node: yaml.ScalarNode) -> Any:
        if node.style == "(":
            return tuple(yaml.load(f"[{node.value[1:-1]}]", _Loader))
        return self.construct_yaml_str(node)


class _TypedLoader(_Loader):
    """A number or flag is `Typed` if it is the whole document or a key's value, and has no tag."""

    def construct_document(self, node: yaml.Node) -> Any:
        return self._with_text(node, super().construct_document(node))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        nodes = {self.construct_object(key): value for key, value in node.value}
        return {key: self._with_text(nodes[key], value) for key, value in mapping.items()}

    def _with_text(self, node: yaml.Node, value: Any) -> Any:
        if (
            type(value) not in (bool, int, float)
            or "!" in self.buffer[node.start_mark.index : node.end_mark.index]
        ):
            return value
        return Typed(value, node.value)


class _StoredLoader(_TypedLoader):
    """For files with a version, which `dump` wrote. A value that it would spell otherwise has been edited."""

    def _with_text(self, node: yaml.Node, value: Any) -> Any:
        found = super()._with_text(node, value)
        return value if isinstance(found, Typed) and dump(value).split()[0] == found.text else found


class _Dumper(yaml.SafeDumper):
    def represent_typed(self, typed: Typed) -> yaml.ScalarNode:
        return self.represent_scalar(self.resolve(yaml.ScalarNode, typed.text, (True, False)), typed.text)

    def represent_list(self, values: Any) -> yaml.SequenceNode:
        return self.represent_sequence(f"{_TAG}seq", values, flow_style=True)


_FirstLoader.add_implicit_resolver("!number", _NUMBER, _NUMBER_STARTS)
_FirstLoader.add_constructor("!number", _FirstLoader.construct_number)
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"None\Z"), ["N"])
_Loader.add_constructor(f"{_TAG}str", _Loader.construct_text)
_Dumper.add_implicit_resolver(f"{_TAG}null", re.compile(r"None\Z|\("), ["N", "("])
_Dumper.add_implicit_resolver(f"{_TAG}float", _NUMBER, _NUMBER_STARTS)  # so that the text '1e6' gets quotes
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(Typed, _Dumper.represent_typed)


def read(path: Path, name: str, keeps_text: bool = False) -> Any:
    """`name` is the path as the user wrote it."""
    text = _PASTED_SPACES.sub(lambda run: run[0].replace("\xa0", " "), _text(path, name))
    text = _FENCED.sub(r"\1\2", text)
    try:
        return parse(text, name, keeps_text)
    except InputError:
        # YAML forbids indenting with tabs, but most such files mean the same whatever a tab's width.
        readings = _readings_of_tabs(text, name, keeps_text) if "\t" in text else []
        if readings and all(one == readings[0] for one in readings):
            return readings[0]
        raise


def parse(text: str, origin: str, keeps_text: bool = False) -> Any:
    """`origin` names the file or argument in errors. If it `keeps_text`, numbers and flags may be `Typed`."""
    loader: type[_FirstLoader] = _Loader
    if re.search(r"(?m)^version: 1\s*$", text):
        loader = _FirstLoader
    elif keeps_text:
        loader = _StoredLoader if re.search(r"(?m)^version: ", text) else _TypedLoader
    try:
        documents = [one for one in yaml.load_all(text, loader) if one is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        fix = next((fix for sign, fix in _FIXES.items() if sign in str(error.problem)), "")
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.{fix}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if len(documents) > 1:
        raise InputError(f"{origin} holds {len(documents)} YAML documents. Keep one.")
    _require_bounded(documents, origin)
    return documents[0] if documents else None


def split_values(text: str) -> list[str]:
    """At the commas outside brackets, braces, parentheses and quotes: `1,[2,3],'a,b'` has three."""
    commas = [sign.start() for sign, depth in _signs(text, 0) if sign[0] == "," and depth == 0]
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *commas, len(text)])]


def _signs(text: str, start: int) -> Iterator[tuple[re.Match[str], int]]:
    """Each with the number of brackets that are open after it."""
    depth = 0
    for sign in _SIGN.finditer(text, start):
        depth = max(depth + (sign[0] in "([{") - (sign[0] in ")]}"), 0)
        yield sign, depth


def _leading_tuple(text: str, start: int) -> str | None:
    """Neither `(3)` nor `(a, b) or c` is one."""
    has_comma = False
    for sign, depth in _signs(text, start):
        if depth > _MAX_DEPTH:
            break
        has_comma |= sign[0] == "," and depth == 1
        if depth == 0:
            found = text[start : sign.end()]
            is_whole = sign[0] == ")" and _VALUE_END.match(text, sign.end())
            return found if is_whole and (has_comma or found == "()") else None
    return None


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _readings_of_tabs(text: str, name: str, keeps_text: bool) -> list[Any]:
    readings, pieces = [], re.split(r"(?m)^([ \t]+)", text)  # every second piece is an indent
    for width in _TAB_WIDTHS:
        spaced = (piece.expandtabs(width) if place % 2 else piece for place, piece in enumerate(pieces))
        with contextlib.suppress(InputError):
            readings.append(parse("".join(spaced), name, keeps_text))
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
        nested = (one for one in level if isinstance(one, dict | list | tuple))
        groups = [one.values() if isinstance(one, dict) else one for one in nested]
        values += sum(map(len, groups))
        if values > _MAX_VALUES:
            break
        if not (level := [value for group in groups for value in group]):
            return
    raise InputError(
        f"{origin} has more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels. Make it smaller."
    )
