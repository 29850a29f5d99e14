"""Finding out how a template writes a reply, with no list of models.

We render replies whose every part is a nonsense word, and look at what the template puts between
those words. Then we parse one more such reply with the result, to see that it is right.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.parsing.format import (
    CDATA,
    GAP,
    ID,
    INDEX,
    NAME,
    NONE,
    TAG,
    THINKING_TAG,
    Calls,
    JsonKeys,
    Marker,
    Pairs,
    Region,
    ReplyFormat,
    atoms,
    escaped,
    schemas_of,
)
from llmlab.parsing.parser import Parser
from llmlab.templates.environment import REASONING
from llmlab.tokenizer.vocabulary import END_OF_GENERATION

Render = Callable[..., str | None]  # takes messages, whether to open a reply, and variables
Fields = dict[str, Any]

ASKS, ASKS_AGAIN, ANSWERS, THINKS, RESULT = "zqAsk", "zqAgain", "zqAnswer", "zqThought", "zqResult"
TOOL, OTHER_TOOL, IDS = "zqTool", "zqOther", ("zqCallOne", "zqCallTwo")
# In alphabetical order, since some templates sort the keys.
KEYS, TEXT, NUMBER = ("zqa", "zqb", "zqc"), "zqText", 7777
AWKWARD = {"zqa": 'a "b" \\n\'c\n', "zqb": NUMBER, "zqc": "007", "zqd": {"e": [1.5, "f", True]}}
_TYPES = {"zqa": "string", "zqb": "integer", "zqc": "string", "zqd": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": type, "description": "-"} for key, type in _TYPES.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "-", "parameters": _PARAMETERS}}
    for name in (TOOL, OTHER_TOOL)
]
_BEFORE_CODE = "<|python_tag|>"
_REASONING = dict.fromkeys(REASONING, THINKS)


class Underivable(Exception):
    """The template writes calls in a way that fits none of our kinds of format."""


def derive(source: str, render: Render) -> ReplyFormat:
    """The format of the template that has this source, and that `render` runs."""
    writer = _Writer(source, render)
    if ANSWERS not in writer.history:
        note = "The template renders no plain chat, so all of a reply is read as content."
        return ReplyFormat(notes=(note,))
    format = _with_answer(writer, _thought(writer))
    if "tool_calls" not in source:
        return format
    try:
        with_calls = _with_channels(_with_calls(writer, format))
        return replace(with_calls, notes=_doubts(writer, with_calls))
    except Underivable as why:
        note = f"The format of tool calls could not be derived, since {why}. They stay content."
        return replace(format, notes=(*format.notes, note))


class _Writer:
    """Renders one reply to a question, and gives the text from the start of that reply."""

    def __init__(self, source: str, render: Render) -> None:
        self.source, self._render = source, render
        self._variables: Fields = {"tools": TOOLS} if "tools" in source else {}
        # Ways to give a call's content and arguments. Templates differ in which they take.
        self.shapes = list(product(("", None), (dict, json.dumps)))
        self.opening = self.after_question([], True) or self._without_tools() or ""
        asks_again = {"role": "user", "content": ASKS_AGAIN}
        self.history = self.after_question([_says(ANSWERS), asks_again]) or ""
        self.before_answer, _, rest = self.history.partition(ANSWERS)
        self.after_answer = rest.partition(ASKS_AGAIN)[0]
        self.header = self._header()

    def _without_tools(self) -> str | None:
        self._variables = {}
        return self.after_question([], True)

    def _header(self) -> str:
        """What comes between the question and any reply. The generation prompt has it too."""
        pieces = atoms(self.before_answer)
        starts = ("".join(pieces[:count]) for count in range(len(pieces), 0, -1))
        # A template may put more instructions between the question and its generation prompt.
        ending = next((start for start in starts if self.opening.endswith(start)), "")
        header = max(ending, _shared_start(self.before_answer, self.opening), key=len)
        return re.sub(rf"(?:(?:{THINKING_TAG.pattern})\s*)+\Z", "", header)  # that is the reply's

    def after_question(
        self, more: Sequence[Fields], opens: bool = False, **variables: Any
    ) -> str | None:
        chat = [{"role": "user", "content": ASKS}, *more]
        text = self._render(
            chat, opens, **{"enable_thinking": True, **self._variables, **variables}
        )
        return text.rpartition(ASKS)[2] if text and ASKS in text else None

    def reply(self, *messages: Fields) -> str:
        text = self.after_question(messages) or ""
        return text[len(_shared_start(text, self.header)) :]

    def calling(self, *calls: tuple[str, Fields], **fields: Any) -> Fields:
        content, form = self.shapes[0]
        listed = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": form(arguments)}}
            for id, (name, arguments) in zip(IDS, calls, strict=False)
        ]
        return {"role": "assistant", "content": content, "tool_calls": listed, **fields}

    def calls(self, *calls: tuple[str, Fields]) -> str:
        return self.reply(self.calling(*calls))


def _says(content: Any, **fields: Any) -> Fields:
    return {"role": "assistant", "content": content, **fields}


# The thought and the answer


def _thought(writer: _Writer) -> Region:
    """The markers around a thought. The second runs up to the answer's text. Both may be empty."""
    opens, closes = _written_thought(writer) or _mentioned_thought(writer) or ("", "")
    if closes.strip() and not opens.strip():  # then only the generation prompt opens it
        opens = writer.opening[len(writer.header) :]
    return _region(opens, closes)


def _with_answer(writer: _Writer, thought: Region) -> ReplyFormat:
    """The markers around an answer, what parts it from a thought, and what ends the turn."""
    opens = _after_thought(writer.before_answer[len(writer.header) :], thought)
    epilogue = writer.reply(_says(ANSWERS)).partition(ANSWERS)[2]
    after = epilogue if TAG.search(epilogue) else writer.after_answer
    closes = _up_to(after, writer.header)[0] if opens.strip() else ""
    ends = tuple(TAG.findall(after[len(closes) :])[:1])
    format = ReplyFormat(content=_region(opens, closes), ends=ends, epilogue=epilogue)

    between, restart = thought.closes.text.removesuffix(opens.strip() and opens), ""
    tag = TAG.search(between)
    if tag and (rest := between[tag.end() :]).strip() and writer.header.endswith(rest):
        between, restart = between[: tag.end()], rest
    if thought.opens and between.strip():
        thought = Region(thought.opens, Marker.of(between), repeats=bool(restart))
        ends = tuple(end for end in ends if end != between.strip())
        return replace(format, thought=thought, restart=Marker.of(restart), ends=ends)
    note = "The template prints reasoning with no markers around it, so that stays content."
    return replace(format, notes=(note,) * (THINKS in writer.reply(_says(ANSWERS, **_REASONING))))


def _written_thought(writer: _Writer) -> tuple[str, str] | None:
    """The text before and after reasoning, if the template writes that in a reply or before a call."""
    if not re.search("reason|think|thought", writer.source):
        return None
    parts = [{"type": "thinking", "thinking": THINKS}, {"type": "text", "text": ANSWERS}]
    for message in (_says(ANSWERS, **_REASONING), _says(parts)):
        before, _, after = writer.reply(message).partition(THINKS)
        if ANSWERS in after and "'" not in before and '"' not in before:  # or it printed the parts
            return before, after.partition(ANSWERS)[0]
    before, _, after = writer.reply(writer.calling((TOOL, {}), **_REASONING)).partition(THINKS)
    closes = re.match(rf"\s*(?:{TAG.pattern})", after)
    return (before, closes[0]) if closes else None


def _mentioned_thought(writer: _Writer) -> tuple[str, str] | None:
    """The tags of a template that never prints reasoning, but opens a thought or cuts one out."""
    text = f"{writer.opening}\n{writer.source}".replace("</", "<").replace("[/", "[")
    tag = THINKING_TAG.search(text)
    return (tag[0], f"{tag[0][0]}/{tag[0][1:]}") if tag else None


def _after_thought(text: str, thought: Region) -> str:
    """`text` without the empty thought, or half of one, that some templates put before any reply."""
    tag = TAG.search(thought.closes.text)
    for marker in (thought.opens.text.strip(), tag[0] if tag else thought.closes.text.strip()):
        if marker and text.lstrip().startswith(marker):
            text = text.lstrip().removeprefix(marker)
    return text


def _up_to(text: str, frame: str) -> tuple[str, str]:
    """The text before the first tag that `frame` has too, or that ends generation, and that tag."""
    usual = {*END_OF_GENERATION, *TAG.findall(frame)}
    end = next((tag for tag in TAG.finditer(text) if tag[0] in usual), None)
    return (text[: end.start()], end[0]) if end else (text, "")


# Tool calls


def _with_calls(writer: _Writer, format: ReplyFormat) -> ReplyFormat:
    arguments = {KEYS[0]: TEXT}
    while writer.shapes and not _shows_call(writer.calls((TOOL, arguments))):
        del writer.shapes[0]
    if not writer.shapes:
        raise Underivable("the template does not print a call's name and arguments")

    def write(*calls: tuple[str, Fields]) -> str:
        """The calls alone, with placeholders for the name, the id and the index."""
        text = _calls_alone(writer, format, writer.calls(*calls))[0]
        for word, placeholder in ((TOOL, NAME), (OTHER_TOOL, NAME), *((id, ID) for id in IDS)):
            text = text.replace(word, placeholder)
        return re.sub(r'(?<=[:"_])[012](?![\w>])', INDEX, text)

    one, two = write((TOOL, arguments)), write((TOOL, arguments), (OTHER_TOOL, arguments))
    calls = _as_json(one, arguments) or _as_pairs(one, write)
    # The second call repeats the first, so whatever else is new lies between the two.
    call = one[len(calls.opens.text) : len(one) - len(calls.closes.text)]
    if two.count(call) == 2:
        _, between, closes = two.split(call)
        calls = replace(calls, between=Marker.of(between))
        if more := Marker.of(closes.removeprefix(calls.closes.text)):  # written only after several
            pattern = f"{calls.closes.pattern}(?:{GAP}{more.pattern})?"
            calls = replace(calls, closes=Marker(closes, pattern))
    return _with_ends(writer, _with_trigger(writer, replace(format, calls=calls)))


def _shows_call(text: str) -> bool:
    return TOOL in text and TEXT in text and f"'{KEYS[0]}'" not in text


def _calls_alone(writer: _Writer, format: ReplyFormat, text: str) -> tuple[str, str]:
    """A reply's text from its first call to its last, and the marker that ends the turn."""
    if thought := format.thought:
        text = _after_thought(text, thought)
    if format.content.closes:  # an empty answer, in its own tags
        text = text.rpartition(format.content.closes.text.strip())[2] or text
    start = max(text.rfind(word) for word in (TOOL, OTHER_TOOL, TEXT, str(NUMBER)))
    tail, end = _up_to(text[start:], writer.header + "".join(format.ends))
    return text[:start] + (tail if end else tail.removesuffix(format.epilogue)), end


def _as_json(text: str, arguments: Fields) -> Calls | None:
    """The format, if the arguments are JSON. The whole call may be one JSON object too."""
    objects = list(_json_objects(text))
    inner = next(((start, end) for start, end, value in objects if value == arguments), None)
    if not inner:
        return None
    for start, end, value in objects:
        paths = dict(_paths(value))
        if NAME in paths and TEXT in paths:
            keys = JsonKeys(paths[NAME], paths[TEXT][:-1], paths.get(ID, ()))
            return _calls(text, start, *inner, end, keys=keys)
    return _calls(text, _first_placeholder(text), *inner, inner[1])


def _json_objects(text: str) -> Iterator[tuple[int, int, Fields]]:
    """Each JSON object in `text` with its start and end, the outer ones first."""
    for brace in re.finditer("{", text[:2000]):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield brace.start(), end, value


def _paths(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each string in nested objects, with the keys that lead to it."""
    if isinstance(value, str):
        yield value, path
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _paths(item, (*path, key))


def _as_pairs(text: str, write: Callable[..., str]) -> Calls:
    """The format, if each argument is written by itself. Texts and numbers may differ in their tags."""
    first, second, third = KEYS
    pieces = _between(
        write((TOOL, {first: TEXT, second: NUMBER, third: TEXT})),
        (first, TEXT, second, str(NUMBER), third, TEXT),
    )
    before, opens_text, text_to_next, opens_other, other_to_next, _, text_to_end = pieces
    other_to_end = _between(write((TOOL, {second: NUMBER})), (second, str(NUMBER)))[-1]
    # What follows a value whatever comes next is that value's closing tag.
    closes_text = _shared_start(text_to_next, text_to_end).rstrip()
    closes_other = _shared_start(other_to_next, other_to_end).rstrip()
    head = _shared_start(before, write((TOOL, {})))
    if not closes_text or NAME not in head:
        raise Underivable("no text marks the end of the tool's name or of an argument")
    pairs = Pairs(
        Marker.of(before[len(head) :]),
        Marker.of(text_to_next[len(closes_text) :]),
        _region(opens_text, closes_text),
        _region(opens_other, closes_other),
    )
    pairs = replace(pairs, prints_python=f"['{TEXT}']" in write((TOOL, {first: [TEXT]})))
    if not closes_other:
        escapes = "\\\\" in write((TOOL, {first: TEXT + "\\"}))
        bare_keys = not re.search(f"['\"]{third}", write((TOOL, {first: {third: TEXT}})))
        pairs = replace(pairs, quote=closes_text, escapes=escapes, bare_keys=bare_keys)
    elif CDATA.opens.text in write((TOOL, {first: f"{TEXT}<\n"})):
        pairs = replace(pairs, has_cdata=True)
    end = len(text) - len(text_to_end) + len(closes_text)
    return _calls(text, _first_placeholder(text), len(head), end, end, pairs=pairs)


def _between(text: str, words: Sequence[str]) -> list[str]:
    """The texts before, between and after these words, which must come in this order."""
    pieces = []
    for word in words:
        before, found, text = text.partition(word)
        if not found:
            raise Underivable("the template leaves out a part of a call, or changes its order")
        pieces.append(before)
    return [*pieces, text]


def _first_placeholder(text: str) -> int:
    return min(at for placeholder in (NAME, ID) if (at := text.find(placeholder)) >= 0)


def _calls(text: str, start: int, first: int, last: int, end: int, **kind: Any) -> Calls:
    """A format from one call's text. The call is `start:end`, and its arguments are `first:last`."""
    if NAME not in text[start:end] or (NAME not in text[start:first] and "keys" not in kind):
        raise Underivable("the template writes a tool's name after its arguments")
    opens, head, tail, closes = map(
        Marker.of, (text[:start], text[start:first], text[last:end], text[end:])
    )
    # The model may leave out an id that comes between the name and the arguments.
    name, _, rest = head.pattern.partition(NAME)
    if ID in rest and "keys" not in kind:
        head = replace(head, pattern=f"{name}{NAME}(?:{rest.replace(ID, ID + ')?')}")
    return Calls(NONE, opens, head, tail, None, closes, **kind)


def _with_trigger(writer: _Writer, format: ReplyFormat) -> ReplyFormat:
    """Find the text that shows that a call has begun: its first tag, if it starts with one."""
    calls, lead = format.calls, ""
    assert calls is not None
    if not calls.opens and calls.between and writer.header.endswith(calls.between.text):
        lead = calls.between.text  # every part starts so, and the prompt has started the first
        calls = replace(calls, opens=calls.between)
        format = replace(format, content=_region(lead + format.content.opens.text, ""))
    opens = calls.opens.text
    tag = re.match(rf"\s*(?:{TAG.pattern}|<[^<>\s=]+[= ])", opens)
    trigger = opens if calls.opens else calls.head.text.partition(NAME)[0]
    trigger = tag[0] if tag and tag[0].strip() not in format.ends else trigger
    if not trigger.strip():
        raise Underivable("nothing marks the start of a call")
    calls = replace(calls, trigger=Marker.of(trigger), is_marked=bool(tag))
    return replace(format, calls=calls, lead=lead)


def _with_ends(writer: _Writer, format: ReplyFormat) -> ReplyFormat:
    """Add the marker that ends a turn of calls. If none does, the start of the result's turn ends it."""
    assert format.calls is not None
    call = writer.calling((TOOL, {KEYS[0]: TEXT}))
    end = _calls_alone(writer, format, writer.reply(call))[1]
    if not end:
        result = {"role": "tool", "content": RESULT, "tool_call_id": IDS[0], "name": TOOL}
        after = writer.reply(call, result).partition(TEXT)[2].partition(RESULT)[0]
        end = next((tag for tag in TAG.findall(after) if tag not in format.markers), "")
    ends = [*format.ends, end]
    if not format.calls.is_marked and _BEFORE_CODE in writer.source:
        # Llama 3 may write its bare calls as it does those to its built-in tools.
        ends += [tag for tag in TAG.findall(writer.source) if tag in END_OF_GENERATION]
        format = replace(format, restart=format.restart or Marker.of(_BEFORE_CODE))
    return replace(format, ends=tuple(dict.fromkeys(filter(None, ends))), end_of_calls=end)


def _with_channels(format: ReplyFormat) -> ReplyFormat:
    """Loosen a format in which each part of a reply has a header of its own, as gpt-oss's has.

    Its template writes ` to=functions.f<|channel|>commentary json<|message|>`, but the model may
    put those fields in another order, and add one.
    """
    calls, tags = format.calls, TAG.findall(format.content.opens.text)
    if not (calls and format.restart and len(tags) == 2 and TAG.findall(calls.head.text) == tags):
        return format
    channel, body = map(escaped, tags)
    opens = replace(calls.opens, pattern=rf"(?:{channel}\w{{1,32}}{GAP})?{calls.opens.pattern}")
    head = replace(calls.head, pattern=rf"{NAME}(?:[ <][^{{\n]{{0,48}})?{body}")
    any_channel = rf"{channel}\w{{1,32}}(?: ?<[^<>\s]{{1,32}}> ?\w{{1,32}})?{body}"
    return replace(
        format,
        content=Region(replace(format.content.opens, pattern=any_channel)),
        calls=replace(calls, trigger=opens, opens=opens, head=head, is_marked=True),
    )


def _doubts(writer: _Writer, format: ReplyFormat) -> tuple[str, ...]:
    """Parse what the template writes. A plain call must come back, and an awkward one should."""

    def is_read_back(arguments: Fields) -> bool:
        text = _calls_alone(writer, format, writer.calls((TOOL, arguments)))[0]
        calls = Parser(format, schemas_of(TOOLS), format.lead).read(text).tool_calls
        return [(call.name, call.arguments) for call in calls] == [(TOOL, arguments)]

    if not is_read_back({KEYS[0]: TEXT, KEYS[1]: NUMBER}):
        raise Underivable("a call that the template wrote did not parse")
    note = "A call with quotes, line breaks or nested values may be misread with this template."
    return (*format.notes, *[note] * (not is_read_back(AWKWARD)))


def _region(opens: str, closes: str) -> Region:
    return Region(Marker.of(opens), Marker.of(closes))


def _shared_start(one: str, other: str) -> str:
    pieces = atoms(one)
    return "".join(pieces[: common_prefix(pieces, atoms(other))])
