"""Text from a peer or a file, made safe for a terminal."""


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
