"""One token, with all that a view needs to show it."""

from dataclasses import dataclass
from enum import IntEnum


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2  # stands for text that the vocabulary cannot spell
    CONTROL = 3  # a marker: read only with `parse_special`, and printed only when asked for
    USER_DEFINED = 4  # a marker that is always read, and always printed
    UNUSED = 5
    BYTE = 6


NO_ID = -1  # for a token whose id a server did not report
HIDDEN = frozenset({TokenType.CONTROL, TokenType.UNKNOWN})
SPECIAL = HIDDEN | {TokenType.USER_DEFINED}


@dataclass(frozen=True, slots=True)
class Token:
    """One token. If it was cut from a text, it knows from where."""

    id: int
    piece: bytes  # bytes, because a token may hold only part of a character
    type: TokenType
    # text[start:end] is what it was made from. Both are None if it was not cut from a text.
    start: int | None = None
    end: int | None = None
    # In a chat prompt: the template's line that wrote it, and the input that it belongs to, if any.
    line: int | None = None
    path: str | None = None

    @property
    def text(self) -> str:
        """The piece as text. Part of a character shows as an escape, such as `\\xe2`."""
        return self.piece.decode("utf-8", "backslashreplace")

    @property
    def special(self) -> bool:
        """Whether it is a marker, and not ordinary text."""
        return self.type in SPECIAL

    @property
    def printed(self) -> bytes:
        """What the token adds to a reply."""
        return b"" if self.type in HIDDEN else self.piece
