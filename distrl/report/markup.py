"""Builds HTML in which a plain string can only be text."""

import html
from collections.abc import Iterable

LONGEST_TEXT = 500


class Markup(str):
    """Made by `tag`, or written by us: not escaped again."""


Content = str | Iterable["Content"] | None


def tag(element: str, /, *content: Content, **attributes: object) -> Markup:
    """`tag("td", "x", class_="number")`. An attribute that is None is left out."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value if isinstance(value, str) else str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    closing = "" if element in ("meta", "input") else f"</{element}>"
    return Markup(f"<{element}{written}>{_joined(content)}{closing}")


def _joined(content: Content) -> str:
    return _escaped(content) if isinstance(content, str) else "".join(map(_joined, content or ()))


def _escaped(text: str) -> str:
    if isinstance(text, Markup):
        return text
    if len(text) > LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]}…"
    if not text.isprintable():  # such as a mark that turns the direction of writing, or half a character
        text = "".join(one if one.isprintable() else " " if one.isspace() else "\ufffd" for one in text)
    return html.escape(text)
