"""Our messages quote labels, names and errors. None of that may act as a command to the terminal."""

import re
import sys

from orchestration.credentials import redacted

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # Ray and torch colour their errors
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Colours are dropped. Other controls, but for tabs and line ends, are spelt out, in a way that is valid JSON."""
    plain = _COLOURS.sub("", text).replace("\r\n", "\n")
    return _CONTROLS.sub(lambda control: f"\\u{ord(control[0]):04x}", plain)


def echo(text: str = "") -> None:
    print(printable(redacted(text)), flush=True)


def warn(text: str) -> None:
    print(printable(redacted(text)), file=sys.stderr, flush=True)
