"""How a model writes a reply: the markers around its thought, its answer and its tool calls.

    <think> reasoning </think> content <tool_call> {"name": "f", "arguments": {}} </tool_call>
    opens             closes           opens       one call                       closes

`templates/reply_format.py` finds these in a chat template. The parser reads by them, and the
grammar for tool calls is built from them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

from llmlab.parsing.reply import ToolCall
from llmlab.parsing.values import Cursor

# The places in a call's text that differ from one call to the next.
NAME, ID, INDEX = "⟨name⟩", "⟨id⟩", "⟨index⟩"
SPACE = r"[ \t\r\n]"
GAP = SPACE + "{0,32}"  # bounded, so that a grammar cannot let a model write spaces for ever
# A whole marker, such as <|end|> or [TOOL_CALLS]. A fence's bracket or a list's is not one.
TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z][A-Z_ ]{2,60}\]|\[e~\[")
THINKING_TAG = re.compile(r"</?[\w:]*(?:think|thought)[\w:]*>|\[/?THINK\w*\]")
_ATOM = re.compile(rf"{TAG.pattern}|⟨\w+⟩|\w+|.", re.DOTALL)

Schemas = Mapping[str, Any]  # each tool's JSON schema, by the tool's name


@dataclass(frozen=True)
class Marker:
    """Text that frames a part of a reply. Models vary the white space in it, so a pattern reads it."""

    text: str  # as the template writes it
    pattern: str  # a regular expression, in the syntax that Python and llguidance share

    @classmethod
    def of(cls, text: str) -> "Marker":
        pieces = re.findall(rf"\s*(?:{_ATOM.pattern})", text.strip())
        pattern = "".join(
            (gap(before, piece) if before else "") + escaped(piece.strip())
            for before, piece in pairwise(["", *pieces])
        )
        # Without its line break, ">>>all\n" would also match the start of ">>>allocate".
        return cls(text, pattern + SPACE * bool(re.search(r"\w\s+\Z", text)))

    def __bool__(self) -> bool:
        return bool(self.pattern)

    def __str__(self) -> str:
        return " ".join(self.text.split())


NONE = Marker("", "")


@dataclass(frozen=True)
class Region:
    """A stretch of plain text between two markers."""

    opens: Marker = NONE
    closes: Marker = NONE
    repeats: bool = False  # whether a reply may have several


@dataclass(frozen=True)
class JsonKeys:
    """Where a call that is one JSON object keeps each of its parts. Each is a path of keys."""

    name: tuple[str, ...]
    arguments: tuple[str, ...]
    id: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as JSON.

    <parameter= city >  Lisbon  </parameter> <parameter= days >  3  </parameter>
    first            text.opens  text.closes next         other.opens  other.closes
    """

    first: Marker
    next: Marker
    text: Region  # around a string
    other: Region  # around any other value
    # In a notation like Python's, a value has no tags, and `quote` is what goes around a string.
    quote: str = ""
    escapes: bool = False  # whether a backslash in such a string starts an escape
    bare_keys: bool = False  # whether a nested object is in that notation too, and not JSON
    prints_python: bool = False  # whether a list or an object is as Python prints it: ['a', True]
    has_cdata: bool = False  # whether a string with markup in it is wrapped as XML wraps one


CDATA = Region(Marker("<![CDATA[", r"<!\[CDATA\["), Marker("]]>", r"\]\]>"))


@dataclass(frozen=True)
class Calls:
    """A run of tool calls: `opens`, a call, any more with `between` before each, and `closes`.

    A call is `head`, which holds its name, then its arguments, and then `tail`.
    """

    trigger: Marker  # the start of `opens`, which shows that a call has begun
    opens: Marker
    head: Marker
    tail: Marker
    between: Marker | None  # None if the template writes only one call a turn
    closes: Marker
    keys: JsonKeys | None = None
    pairs: Pairs | None = None  # None if the arguments are JSON
    is_marked: bool = True  # whether `trigger` is a tag, or else text that an answer might hold

    @property
    def example(self) -> str:
        """A call, with a placeholder for each part that varies."""
        arguments = "⟨arguments as JSON⟩"
        if pairs := self.pairs:
            arguments = (
                f"{pairs.first.text}⟨key⟩{pairs.text.opens.text}⟨value⟩{pairs.text.closes.text}"
            )
        parts = (self.opens.text, self.head.text, arguments, self.tail.text, self.closes.text)
        return "".join(parts).strip()


class DeclaredCalls(Protocol):
    """A way to read calls that a model's makers gave, in place of the one derived from its template."""

    @property
    def trigger(self) -> Marker: ...
    def read(self, cursor: Cursor, tools: Schemas) -> Iterator[ToolCall]: ...


@dataclass(frozen=True)
class ReplyFormat:
    """All that is known of how a template writes a reply. With no markers, a reply is all content."""

    thought: Region | None = None
    content: Region = Region()
    calls: Calls | None = None
    declared_calls: DeclaredCalls | None = None
    restart: Marker = NONE  # a new header between two parts, as after gpt-oss's thought
    lead: str = ""  # the start of every reply, which the prompt has already written
    ends: tuple[str, ...] = ()  # the markers that end the turn: after an answer, or after calls
    end_of_calls: str = ""  # which of those follows calls
    epilogue: str = ""  # all that the template writes after its last reply
    notes: tuple[str, ...] = ()  # what could not be derived

    @property
    def markers(self) -> str:
        """The text of every marker that belongs inside a reply. A plain reply has none."""
        if not (self.thought or self.calls or self.declared_calls):
            return ""
        regions = [self.thought or Region(), self.content]
        markers: list[Marker | None] = [self.restart]
        if calls := self.calls:
            markers += [calls.opens, calls.head, calls.tail, calls.between, calls.closes]
        if calls and (pairs := calls.pairs):
            regions += [pairs.text, pairs.other]
            markers += [pairs.first, pairs.next]
        markers += [marker for region in regions for marker in (region.opens, region.closes)]
        markers += [self.declared_calls.trigger] if self.declared_calls else []
        return "\n".join(marker.text for marker in markers if marker)


def atoms(text: str) -> list[str]:
    """Cut text into tags, words and single characters, so that two texts never part inside a tag."""
    return _ATOM.findall(text)


def gap(left: str, right: str) -> str:
    """The pattern for the white space that may come between two texts."""
    before, after = left.rstrip()[-1:], right.lstrip()[:1]
    is_spaced = left[-1:].isspace() or right[:1].isspace()
    if is_spaced and before.isalnum() and after.isalnum():
        return SPACE + "{1,32}"
    return GAP if is_spaced or before in ">]}[{(," or after in "<]})," else ""


def escaped(text: str) -> str:
    """A pattern that matches just this text."""
    text = re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def schemas_of(tools: Any) -> dict[str, Any]:
    """Each tool's schema by its name, from a list of tools in OpenAI's format or of bare functions."""
    listed = tools if isinstance(tools, list | tuple) else ()
    functions = (tool.get("function", tool) for tool in listed if isinstance(tool, Mapping))
    return {
        str(function["name"]): function.get("parameters") or {}
        for function in functions
        if isinstance(function, Mapping) and "name" in function
    }
