"""Reads and writes YAML with ruamel.yaml.

Configs and stored runs rely on three differences from YAML 1.2:

- `yes`, `no`, `on` and `off` are booleans, as in YAML 1.1.
- Numbers are decimal, and `1e6` is an integer. `0x10`, `1:30` and dates are text.
- `None` and `(3, 3)` mean what they do in Python, except in a file that says `version: 1`.

None of ruamel.yaml's own modes gives these, so `_Constructor` reads each value that has no quotes or tag.
"""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag
from ruamel.yaml.tokens import ScalarToken

from distrl.core.arguments import YamlScalar
from distrl.core.errors import InputError
from distrl.core.files import read_limited

MAX_FILE_BYTES = 1 << 20
_MAX_VALUES = 100_000  # after aliases are expanded
_MAX_DEPTH = 32
_CORE = "tag:yaml.org,2002:"
_PLAIN = "!plain"
_NUMBER = r"[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))"
_FLAG = "true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"
# A quoted text where a value starts, a comment, a comma or a bracket.
_TOKEN = re.compile(r"""(?:^|(?<=[,:(\[{]))\s*(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")| #.*|[,()\[\]{}]""")
_VALUE_END = re.compile(r"[ \t]*([\r\n\0,\]}]|:\s|[ \t]#)")
# Text pasted from a web page brings no-break spaces where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"(?m)^[- \xa0]+|:\xa0+|,\xa0+(?=[\[\d])")
_FENCED = re.compile(r"\A(\s*)```\w*(.*\n)```\s*\Z", re.DOTALL)  # copied whole from Markdown
_FIXES = {"\\t": " Indent with spaces, not tabs.", "'`'": " Remove Markdown's backticks."}


def parse(text: str, origin: str, keeps_text: bool = False) -> Any:
    """Read one document. `origin` names the file or argument in errors.

    With `keeps_text`, a number or boolean may come back as a `YamlScalar`, which also has the text.
    """
    yaml = _reader()
    if is_version_1 := bool(re.search(r"(?m)^version: 1\s*$", text)):
        yaml.Scanner = Scanner
    constructor = yaml.constructor
    constructor.reads_none, constructor.keeps_text = not is_version_1, keeps_text and not is_version_1
    constructor.is_stored = bool(re.search(r"(?m)^version: ", text))
    try:
        nodes = list(yaml.compose_all(text))
        _check_nodes(nodes, origin)
        documents = [one for one in map(constructor.construct_document, nodes) if one is not None]
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark and "\n" in text else ""
        fix = next((fix for sign, fix in _FIXES.items() if sign in str(error.problem)), "")
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.{fix}") from None
    # ruamel.yaml raises the others for a value that does not fit its tag, or an unknown %YAML version.
    except (
        YAMLError,
        ValueError,
        TypeError,
        OverflowError,
        LookupError,
        AssertionError,
        RecursionError,
    ) as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"{origin} is not valid YAML: {problem}.") from None
    if len(documents) > 1:
        raise InputError(f"{origin} holds {len(documents)} YAML documents. Keep one.")
    return documents[0] if documents else None


def read(path: Path, name: str, keeps_text: bool = False) -> Any:
    """Read a file. `name` is the path as the user wrote it."""
    text = _PASTED_SPACES.sub(lambda run: run[0].replace("\xa0", " "), _read_text(path, name))
    text = _FENCED.sub(r"\1\2", text)
    try:
        return parse(text, name, keeps_text)
    except InputError:
        # YAML forbids indenting with tabs, but most such files mean the same whatever a tab's width.
        readings, pieces = [], re.split(r"(?m)^([ \t]+)", text)  # every second piece is an indent
        for width in (2, 4, 8) if "\t" in text else ():
            spaced = (piece.expandtabs(width) if index % 2 else piece for index, piece in enumerate(pieces))
            with contextlib.suppress(InputError):
                readings.append(parse("".join(spaced), name, keeps_text))
        if readings and all(one == readings[0] for one in readings):
            return readings[0]
        raise


def dump(data: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Resolver, yaml.Representer = _QuotingResolver, _Representer
    yaml.default_flow_style, yaml.width = False, sys.maxsize
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text)
    return text.getvalue()


def split_values(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes: `1,[2,3],'a,b'` has three values."""
    commas = [token.start() for token, depth in _tokens(text, 0) if token[0] == "," and depth == 0]
    return [text[start + 1 : end].strip() for start, end in itertools.pairwise([-1, *commas, len(text)])]


def _read_text(path: Path, name: str) -> str:
    import ftfy  # slow to import, and actors read no files

    data = read_limited(path, MAX_FILE_BYTES, name=name, kind="a YAML file")
    try:
        return ftfy.guess_bytes(data)[0].removeprefix("\ufeff")  # UTF-8, UTF-16 or Windows-1252
    except UnicodeDecodeError:
        raise InputError(f"{name} is not text. Save it as UTF-8.") from None


def _tokens(text: str, start: int) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each `_TOKEN` with the number of brackets that are open after it."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth = max(depth + (token[0] in "([{") - (token[0] in ")]}"), 0)
        yield token, depth


def _leading_tuple(text: str, start: int) -> str | None:
    """The tuple that begins at `start`, if there is one. Neither `(3)` nor `(a, b) or c` is a tuple."""
    has_comma = False
    for token, depth in _tokens(text, start):
        if depth > _MAX_DEPTH:
            break
        has_comma |= token[0] == "," and depth == 1
        if depth == 0:
            found = text[start : token.end()]
            is_whole = token[0] == ")" and _VALUE_END.match(text, token.end())
            return found if is_whole and (has_comma or found == "()") else None
    return None


def _number(text: str) -> int | float:
    text = text.replace("_", "").lower()
    if text.lstrip("-+").isdigit():
        return int(text)
    number = float(text.replace(".inf", "inf").replace(".nan", "nan"))
    return int(number) if "e" in text and number.is_integer() and abs(number) <= 2**53 else number


def _as_written(value: bool | int | float) -> str:
    """The text that `dump` writes for a value. YAML 1.1 needs the point in `1.0e-05`."""
    text = re.sub(r"^(-?\d+)e", r"\1.0e", repr(value).lower())
    return text.replace("inf", ".inf").replace("nan", ".nan")


def _reader() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Resolver = _TupleScanner, _Resolver
    yaml.Composer, yaml.Constructor = _Composer, _Constructor
    yaml.composer.warn_double_anchors = False  # YAML allows an anchor to be redefined
    return yaml


def _check_nodes(documents: list[Node], origin: str) -> None:
    """Refuse repeated keys, and aliases that make a few lines stand for an enormous or endless value."""
    nodes, values = [(node, 1) for node in documents], 0
    for node, depth in nodes:  # the list grows during the loop
        children = [] if isinstance(node, ScalarNode) else node.value
        values += len(children)
        if values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise InputError(
                f"{origin} has more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels. Make it smaller."
            )
        if isinstance(node, MappingNode):
            seen = set()  # ruamel.yaml's own check skips a mapping that has a merge key
            for key in (key for key, _ in children if isinstance(key, ScalarNode)):
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice; keep one"
                    raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
            children = itertools.chain.from_iterable(children)
        nodes += ((child, depth + 1) for child in children)


class _TupleScanner(Scanner):
    def scan_plain(self) -> Any:
        """Take a tuple as one token. Inside brackets, YAML would end it at its first comma."""
        reader = self.reader
        if reader.peek() == "(" and (text := _leading_tuple(reader.buffer, reader.pointer)):
            start = reader.get_mark()
            reader.forward(len(text))
            return ScalarToken(text, False, start, reader.get_mark(), style="(")
        return super().scan_plain()


class _Resolver(VersionedResolver):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_plain = kind is ScalarNode and implicit[0] and value != "<<"
        return Tag(suffix=_PLAIN) if is_plain else super().resolve(kind, value, implicit)


class _Composer(Composer):
    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        if node.style == "(":
            node = self.anchors[anchor] = _reader().compose(f"[{node.value[1:-1]}]")
            node.tag = "!tuple"
        return node


class _Constructor(SafeConstructor):
    reads_none: bool
    keeps_text: bool  # of a number or boolean that is a key's value, or the whole document
    is_stored: bool  # `dump` wrote the file, so only values that someone has edited since keep their text

    def construct_plain(self, node: ScalarNode) -> Any:
        text = self.construct_scalar(node)
        if text in ("", "~", "null", "Null", "NULL") or (text == "None" and self.reads_none):
            return None
        if re.fullmatch(_FLAG, text):
            return self.construct_yaml_bool(node)
        return _number(text) if re.fullmatch(_NUMBER, text) else text

    def construct_tuple(self, node: SequenceNode) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))

    def construct_document(self, node: Any) -> Any:
        return self._with_text(node, super().construct_document(node))

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        return mapping | {
            self.construct_object(key): self._with_text(value, self.construct_object(value))
            for key, value in node.value
            if isinstance(key, ScalarNode)
        }

    def _with_text(self, node: Node, value: Any) -> Any:
        if not (self.keeps_text and node.tag == _PLAIN and isinstance(value, int | float)):
            return value
        return value if self.is_stored and _as_written(value) == node.value else YamlScalar(value, node.value)


_Constructor.add_constructor(_PLAIN, _Constructor.construct_plain)
_Constructor.add_constructor("!tuple", _Constructor.construct_tuple)


class _QuotingResolver(VersionedResolver):
    """Puts text in quotes if distrl, or a tool that reads YAML 1.1, could take it for something else."""

    processing_version = (1, 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if tag == f"{_CORE}str" and implicit[0] and re.fullmatch(rf"(?s){_NUMBER}|None|[(:].*|.*\?.*", value):
            return Tag(suffix="!not-text")
        return tag


class _Representer(SafeRepresenter):
    def represent_typed(self, typed: YamlScalar) -> ScalarNode:
        tag = self.dumper.resolver.resolve(ScalarNode, typed.text, (True, False))
        return self.represent_scalar(tag, typed.text)

    def represent_list(self, data: Any) -> SequenceNode:
        return self.represent_sequence(f"{_CORE}seq", data, flow_style=True)

    def represent_float(self, data: Any) -> ScalarNode:
        return self.represent_scalar(f"{_CORE}float", _as_written(data))


_Representer.add_representer(YamlScalar, _Representer.represent_typed)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(float, _Representer.represent_float)
