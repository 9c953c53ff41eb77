"""Numbers and lists of numbers as text."""

import json
import re
from collections.abc import Iterable

_GROUPS = r"[1-9]\d{0,2}(?:[%s'\u2019\xa0\u202f\u2009]\d{3})+"  # thousands
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_FORMS = {
    mark: re.compile(rf"[-+]?(?:{_GROUPS % other}|\d*)(?:\{mark}\d*)?{_EXPONENT}")
    for mark, other in (".,", ",.")
}
_NOT_DIGITS = {mark: re.compile(rf"[^-+\deE{mark}]") for mark in ".,"}
# As spreadsheets show numbers: `(1.5)` and `1.5-` are negative.
_DECORATED = re.compile(r"\((?P<bracketed>[^(),]*+(?:,\d[^(),]*+)*+)\)|(?P<followed>.*\d)-|(?P<percent>.*)%")
# What Python prints around values: `array([1., 2.], dtype=float32)`, `np.float32(1.5)`, `tensor([1, 2])`.
_WRAPPERS = re.compile(r"dtype=[\w.]+|device='[\w:]+'|\b(?:(?:np|numpy)\.\w+|array|tensor)(?=\()")
_NUMPY_TRUTH = re.compile(r"np\.(True|False)_")
_PUNCTUATION = str.maketrans("[](),", "     ")
_AS_JSON = str.maketrans("'()", '"[]')
# The first group is kept: a text, a bare key, or commas that more follows.
_KEY_OR_VALUE = re.compile(r'("[^"]*+"|[-+.\w]++(?=\s*+:)|,[\s,]*+(?![]}]))|([-+.\w]++)|,[\s,]*+')
_LONGEST_DECORATED = 100
# The typographic minus, and the full-width forms of East Asian keyboards.
_AS_ASCII = {0x2212: "-"} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_TRUTHS = {"true": 1.0, "false": 0.0}


class Notation:
    """A file has one decimal mark, which the first rows that hold a point or a comma decide."""

    def __init__(self) -> None:
        self.mark = ""

    def learn(self, cells: Iterable[str], separator: str) -> None:
        proven, likely = set(), set()  # `0,5` has one reading, and `1,234` has two
        for cell in cells:
            if "." in cell or "," in cell:
                digits = cell.strip().strip("()%-\u2212")
                marks = [mark for mark, form in _FORMS.items() if form.fullmatch(digits)]
                if len(marks) == 1:
                    proven.add(marks[0])
                elif marks:
                    likely.add("," if "," in cell else ".")
        if separator == ";":
            self.mark = min(proven or likely, default="")  # the comma, given both
        else:
            self.mark = max(proven or likely - {","}, default="")

    def number(self, text: str) -> float:
        """Raises ValueError, with advice if the text would be a number in another file."""
        text = text.strip().translate(_AS_ASCII)
        if text.lower() in _TRUTHS:
            return _TRUTHS[text.lower()]
        if _FORMS[self.mark or "."].fullmatch(text):
            if not self.mark and "," in text:
                raise Ambiguous("its comma may mark decimals or thousands. Write it without a comma")
            return float(_NOT_DIGITS[self.mark or "."].sub("", text).replace(",", "."))
        if self.mark == "," and _FORMS["."].fullmatch(text):
            raise Ambiguous("other numbers have a decimal comma. Use one decimal mark throughout")
        if len(text) <= _LONGEST_DECORATED and (decorated := _DECORATED.fullmatch(text)):
            inner = decorated[decorated.lastgroup or 0]
            if inner.strip()[:1].isdigit() or decorated["percent"]:
                return self.number(inner) / (100 if decorated["percent"] else -1)
        return float(text)


class Ambiguous(ValueError):
    """Text that reads as two different numbers."""


def spaced(text: str) -> str:
    """A list, nested or not, in JSON's, Python's or NumPy's way, as its items with spaces between."""
    if "(" in text or "np." in text:
        text = _unwrapped(text)
    if "," not in text:
        text = text.replace(";", " ")
    return text.translate(_PUNCTUATION)


def item_value(item: str) -> float:
    return _TRUTHS[item.lower()] if item.lower() in _TRUTHS else float(item.translate(_AS_ASCII))


def parse_object(text: str) -> object:
    """JSON, or a dict as Python prints it. The latter's numbers stay text, since `3.` is not JSON."""
    if "'" not in text:
        return json.loads(text)
    plain = _unwrapped(text).translate(_AS_JSON)
    return json.loads(
        _KEY_OR_VALUE.sub(lambda found: f'"[{found[2]}]"' if found[2] else found[1] or "", plain)
    )


def _unwrapped(text: str) -> str:
    return _NUMPY_TRUTH.sub(r"\1", _WRAPPERS.sub("", text))
