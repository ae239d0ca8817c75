"""What the user is told when there can be no verdict."""


class InputError(Exception):
    """A file, a name or a flag cannot be used. The message says why, in one line."""


def printable(text: str) -> str:
    """Spell out control characters, so that an id or a message cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """As `printable`, with line breaks spelled out too."""
    return printable(text).replace("\n", "\\n")
