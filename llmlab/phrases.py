"""Formatting numbers and untrusted text for messages."""

import math
import shlex
import sys

import regex

# Controls can move a terminal's cursor, and direction overrides can reorder what is around them.
_UNSAFE = regex.compile(r"[[\p{Cc}\p{Cs}\u202a-\u202e\u2066-\u2069]--[\n\t]]", regex.V1)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(share: float) -> str:
    """A share as a percentage. It is never rounded to 0% or 100%."""
    if math.isnan(share):
        return "unknown"
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def chance(share: float) -> str:
    """Like `percent`, but a share below 0.1% is written in scientific notation."""
    return f"{share:.1e}" if 0 < share < 0.001 else percent(share)


def printable(text: str) -> str:
    """`text` with its control characters written as escapes. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: escaped(match[0]), text)


def escaped(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # Python's stand-in for a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    if "\x80" <= character <= "\xff":  # a whole character, which Python would write like a byte
        return f"\\u{ord(character):04x}"
    return character.encode("unicode_escape").decode()


def how_to_install(extra: str) -> str:
    """A command that installs an extra's packages, which works in a clone and away from one."""
    from importlib.metadata import requires  # it is slow to import

    wanted = (each.partition(";") for each in requires("llmlab") or ())
    names = (
        f"'{name.strip()}'" for name, _, marker in wanted if marker.strip("'\" ").endswith(extra)
    )
    return f"Run: {shlex.quote(sys.executable)} -m pip install {' '.join(names)}"
