"""The parser. It takes a reply's text piece by piece, and sorts it into reasoning, content and calls.

Nothing that it has sent is taken back, so it holds back whatever could still become a marker, as
the stop rules do. Once a tool call opens it holds back everything, and reads that when the reply
is over. So every way to cut the text into pieces gives the same message.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import lru_cache
from string import ascii_letters, digits

import regex

from llmlab.checks import check_text
from llmlab.errors import InputError
from llmlab.parsing.calls import A_NAME, read_calls
from llmlab.parsing.format import ReplyFormat, Schemas, escaped
from llmlab.parsing.reply import Kind, Problem, Reply, ReplySpan, ToolCall
from llmlab.parsing.values import Cursor, Malformed, compiled, search

LONGEST_MARKER = 512
# llama.cpp's names. "none" leaves a thought in the content, and the others all take it out.
REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")
_AFTER_A_MARKER = regex.compile(r"\s*\n|\s*")  # a new line keeps its indentation
_IN_CODE = regex.compile(r"`\w*\Z")  # text that ends in an opening backtick or fence


class State(Enum):
    START = "start"  # there has been neither a thought nor any content
    THOUGHT = "thought"
    CONTENT = "content"
    ENDED = "ended"


@dataclass
class Delta:
    """What a piece of text adds to the message."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Parser:
    """Call `feed` with each piece of a reply, and then `finish`. The whole is then in `reply`.

    `begun` is the part of the reply that the prompt has already written, such as "<think>".
    `seed` goes into the ids of calls, so that those differ from turn to turn.
    """

    def __init__(
        self, format: ReplyFormat, tools: Schemas | None = None, begun: str = "", seed: str = ""
    ) -> None:
        self.format, self.tools, self.state = format, tools or {}, State.START
        self.begun = begun
        self._seed, self._is_over, self._has_markers = seed, False, bool(format.markers)
        self._pieces: list[str] = []  # all that was fed
        self._unread: list[str] = []  # what is held back
        self._is_in_call = False

        self._at = -len(begun)  # how far the spans have got. The reply's own text starts at 0
        self._spaces: list[str] = []  # white space, which a marker after it would swallow
        self._follows_marker, self._last = False, ""  # `_last` is the end of the latest text
        self._backticks = 0  # on the current line
        self._texts: dict[Kind, list[str]] = {Kind.REASONING: [], Kind.CONTENT: []}
        self._sent = dict.fromkeys(self._texts, 0)
        self._spans: list[ReplySpan] = []
        self._calls: list[ToolCall] = []
        self._problems: list[Problem] = []
        self._read(begun)

    def feed(self, text: str) -> Delta:
        """Take the next piece. Gives what is now known to be reasoning or content."""
        check_text("The reply", text)
        if self._is_over:
            raise InputError("This parser has finished. Make another for the next reply.")
        self._pieces.append(text)
        if self._is_in_call:
            self._unread.append(text)
        else:
            self._read(text)
        return self._delta()

    def finish(self) -> Delta:
        """The reply is over. Gives what was held back, and the tool calls."""
        if self._is_over:
            return Delta()
        self._is_over = True
        self._read("")
        spaces = "".join(self._spaces)
        is_own = self.state != State.THOUGHT and not self._follows_marker
        is_own = is_own and spaces != regex.split(r"\S", self.format.epilogue)[0]
        self._add(Kind.CONTENT if is_own else Kind.MARKER, spaces)
        if self.state == State.THOUGHT:
            self._note_unclosed()
        self._check_after_end()
        return replace(self._delta(), tool_calls=list(self._calls))

    def read(self, text: str) -> Reply:
        """Parse a whole reply at once."""
        self.feed(text)
        self.finish()
        return self.reply

    @property
    def reply(self) -> Reply:
        """The message so far."""
        reasoning, content = ("".join(texts) for texts in self._texts.values())
        text, notes = "".join(self._pieces), self.format.notes
        if self.tools and not (notes or self.format.calls or self.format.declared_calls):
            notes = ("The template never writes a tool call, so any call stays in the content.",)
        calls, problems, spans = list(self._calls), list(self._problems), list(self._spans)
        return Reply(content, reasoning, calls, problems, text, spans, notes)

    @property
    def open_call(self) -> str | None:
        """The text from the start of the first tool call on, or None if none has opened."""
        return "".join(self._unread) if self._is_in_call else None

    @property
    def _is_quoted(self) -> bool:
        """Whether an opening backtick comes just before here, as in an answer about a tag."""
        is_one = self._last.endswith("`") and not self._last.endswith("``")
        return is_one and self._backticks % 2 == 1 and not self._spaces

    # Finding the markers

    def _read(self, more: str) -> None:
        text, at = "".join([*self._unread, more]), 0
        while True:
            markers = _markers(self.format, self.state, bool(self.tools))
            known = len(text)  # up to here, more text cannot change what matches
            if not self._is_over:
                # With (?!) nothing can match, so this finds where the text runs out in a marker.
                found = search(f"{markers}(?!)", text, max(at, known - LONGEST_MARKER), True)
                known = found.start() if found else known
            found = search(markers, text, at)
            if not (found and found[0] and found.start() < known):
                self._text(text[at:known])
                self._unread = [text[known:]]
                return
            self._text(text[at : found.start()])
            if found.lastgroup == "call" and self._is_quoted:
                self._text(found[0])
                at = found.end()
                continue
            if found.lastgroup == "call" and not self._is_over:
                self._unread, self._is_in_call = [text[found.start() :]], True
                return
            at = self._on_marker(found)

    def _on_marker(self, found: "regex.Match[str]") -> int:
        """Act on a marker. Gives the place at which reading goes on."""
        thought, is_thinking = self.format.thought, self.state == State.THOUGHT
        may_repeat = thought and thought.repeats
        match found.lastgroup:
            case "call":
                return self._read_calls(found)
            case "end":
                if is_thinking:
                    self._note_unclosed()
                self._marker("", State.ENDED)
                self._add(Kind.END, found[0])
            case "opens_thought" if self.state == State.START or may_repeat:
                self._marker(found[0], State.THOUGHT)
            case "opens_thought" if is_thinking:  # which the prompt has opened already
                (self._marker if self._follows_marker else self._text)(found[0])
            case "closes_thought" if self.state != State.CONTENT or may_repeat:
                self._marker(found[0], State.CONTENT)
            case "opens_thought":
                self._leak(found[0], "opens a thought, but only one at the very start is read")
            case "closes_thought":
                self._leak(found[0], "closes a thought that is not open")
            case _:
                self._marker(found[0], State.CONTENT)
        return found.end()

    def _leak(self, tag: str, fault: str) -> None:
        is_quoted = self._is_quoted
        self._text(tag)
        if not is_quoted:
            at = self._at + len("".join(self._spaces)) - len(tag)
            self._problem("thought-leaked", at, f"{tag.strip()} {fault}. It stays in the content.")

    def _note_unclosed(self) -> None:
        closes = self.format.thought and self.format.thought.closes
        if closes:
            message = f"The reply ends inside its thought, with no {closes}, so it has no answer."
            self._problem("thought-unclosed", self._at, message)

    def _check_after_end(self) -> None:
        if self.state != State.ENDED:
            return
        start, ends = self._spans[-1].start if self._spans else 0, self.format.ends
        pieces = regex.split(f"({'|'.join(map(escaped, ends))})", self.reply.text[start:])
        end, *rest = pieces[1:] or [""]
        usual = "".join(self.format.epilogue.split())
        if any("".join(piece.split()) not in usual for piece in rest[::2]):
            message = f"{end} ends the turn, and what follows it is no part of the message."
            self._problem("marker-leaked", start, message)

    # Tool calls

    def _read_calls(self, trigger: "regex.Match[str]") -> int:
        text, start = trigger.string, trigger.start()
        cursor, fault, calls = Cursor(text, start), None, list[ToolCall]()
        try:
            for call in self._each_call(cursor):
                calls.append(call)  # one by one, to keep those before a fault
        except Malformed as error:
            fault = error
        if not self._is_meant(text, start, calls):
            self._text(text[start : (end := max(trigger.end(), cursor.at))])
            return end
        for call in calls:
            self._marker(text[start : max(start, call.start)], State.CONTENT)
            self._add_call(call, text[max(start, call.start) : call.end])
            start = max(start, call.end)
        if not fault:
            self._marker(text[start : cursor.at], State.CONTENT)
            return cursor.at
        return self._recover(trigger, start, max(fault.at, cursor.at), fault, bool(calls))

    def _recover(
        self,
        trigger: "regex.Match[str]",
        start: int,
        reached: int,
        fault: Malformed,
        has_calls: bool,
    ) -> int:
        """Leave a faulty call in the content, up to its closing tag or the next call. Gives its end."""
        format, text = self.format, trigger.string
        closes = format.calls.closes.pattern if format.calls else ""
        edges = [closes] * bool(closes) + [f"(?={trigger.re.pattern})", r"\Z"]
        edge = search("|".join(edges), text, max(reached, trigger.end()))
        end = edge.end() if edge else len(text)
        is_only_a_tag = has_calls and format.calls and _is_start_of(text[start:end], closes)
        if is_only_a_tag:
            self._marker(text[start:end])
        else:
            self._text(text[start:end], Kind.UNPARSED)
        at = self._at + len("".join(self._spaces)) - (end - fault.at)
        self._problem("tool-call-malformed", at, f"A tool call does not parse: {fault}.")
        return end

    def _each_call(self, cursor: Cursor) -> Iterator[ToolCall]:
        if declared := self.format.declared_calls:
            return declared.read(cursor, self.tools)
        assert self.format.calls is not None
        return read_calls(self.format.calls, cursor, self.tools)

    def _is_meant(self, text: str, start: int, calls: list[ToolCall]) -> bool:
        """Whether this is a call, and not an answer that happens to hold JSON."""
        if self.format.declared_calls or (self.format.calls and self.format.calls.is_marked):
            return True
        if calls and self.state == State.START:
            return True
        nearby = regex.findall(A_NAME, text[start : start + 160])
        return not _IN_CODE.search(self._last) and any(word in self.tools for word in nearby)

    def _add_call(self, call: ToolCall, text: str) -> None:
        start = max(self._at, 0)
        self._add(Kind.TOOL_CALL, text)
        id = call.id or _made_up_id(f"{self._seed}\0{len(self._calls)}\0{call!r}")
        self._calls.append(replace(call, id=id, start=start, end=self._at))

    # Building the message

    def _text(self, text: str, kind: Kind | None = None) -> None:
        """Add text to the thought or the content. White space at its end waits for what comes next."""
        if self.state == State.ENDED:
            self._add(Kind.END, text)
            return
        body = text.rstrip() if self._has_markers else text
        if body:
            whole, self._spaces = "".join([*self._spaces, body]), []
            field = Kind.REASONING if self.state == State.THOUGHT else Kind.CONTENT
            if self._follows_marker:
                padding = _AFTER_A_MARKER.match(whole)
                assert padding is not None
                self._add(Kind.MARKER, padding[0])
                whole = whole[padding.end() :]
                self._texts[field] += ["\n"] * bool(self._texts[field])  # keeps two parts apart
            self._add(kind or field, whole)
            self._follows_marker, self._last = False, (self._last + whole)[-16:]
            _, newline, line = whole.rpartition("\n")
            self._backticks = line.count("`") + (0 if newline else self._backticks)
            self.state = State.CONTENT if self.state == State.START else self.state
        self._spaces += [text[len(body) :]] * (len(text) > len(body))

    def _marker(self, text: str, state: State | None = None) -> None:
        self._add(Kind.MARKER, "".join([*self._spaces, text]))
        self._spaces, self._follows_marker, self._last, self._backticks = [], True, "", 0
        self.state = state or self.state

    def _add(self, kind: Kind, text: str) -> None:
        in_prompt = max(-self._at, 0)  # how many of its characters the prompt wrote
        start, self._at = max(self._at, 0), self._at + len(text)
        if not (text := text[in_prompt:]):
            return
        field = Kind.CONTENT if kind == Kind.UNPARSED else kind
        if field in self._texts:
            self._texts[field].append(text)
        if self._spans and self._spans[-1].kind == kind and kind != Kind.TOOL_CALL:
            start = self._spans.pop().start
        self._spans.append(ReplySpan(kind, start, self._at))

    def _problem(self, code: str, at: int, message: str) -> None:
        self._problems.append(Problem(code, max(at, 0), message))

    def _delta(self) -> Delta:
        reasoning, content = ("".join(t[self._sent[kind] :]) for kind, t in self._texts.items())
        self._sent = {kind: len(texts) for kind, texts in self._texts.items()}
        return Delta(reasoning, content)


@lru_cache(maxsize=256)
def _markers(format: ReplyFormat, state: State, has_tools: bool) -> str:
    """A pattern for the markers that count in this state, with a named group for each kind."""
    patterns: dict[str, str] = {}
    if thought := format.thought:
        patterns |= {
            "opens_thought": thought.opens.pattern,
            "closes_thought": thought.closes.pattern,
        }
    if state != State.THOUGHT:
        frames = (format.content.opens, format.content.closes, format.restart)
        patterns["frame"] = "|".join(marker.pattern for marker in frames if marker)
        if format.declared_calls:
            patterns["call"] = format.declared_calls.trigger.pattern
        elif format.calls and (format.calls.is_marked or has_tools):
            patterns["call"] = format.calls.trigger.pattern
    patterns["end"] = "|".join(f"{escaped(end)}(?!`)" for end in format.ends)  # or it is quoted
    groups = [f"(?P<{name}>{p})" for name, p in patterns.items() if p and state != State.ENDED]
    return f"(?:{'|'.join(groups) or '(?!)'})"


def _is_start_of(text: str, pattern: str) -> bool:
    return bool(compiled(rf"\s*{pattern}").fullmatch(text, partial=True))


def _made_up_id(seed: str) -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id."""
    digest = hashlib.sha256(seed.encode(errors="replace")).digest()
    return "".join((ascii_letters + digits)[byte % 62] for byte in digest[:9])
