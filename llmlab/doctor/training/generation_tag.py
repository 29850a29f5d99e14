"""Adding {% generation %} to a template that lacks it, so that transformers can mask all but the replies.

The loop that prints a reply is changed to gather each turn's text. Of the assistant's turn, what follows
its header goes inside the tag. The result is offered only if trials show that it is right.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from llmlab.errors import TemplateError
from llmlab.templates.environment import DIALECTS
from llmlab.templates.examples import REQUESTS, SOME_DAY
from llmlab.templates.messages import Message, as_messages
from llmlab.templates.probe import ANSWERS, ASKS, ASKS_AGAIN, PROBE
from llmlab.templates.template import Marked, Template, ToRender

_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_LOOP_TAG = re.compile(r"(\{%[-+]?)\s*(?:for\s+(\w+)|endfor)\b.*?([-+]?%\})", re.DOTALL)
_ANSWERS_AGAIN = "zq7again"
_TWO_REPLIES = [*PROBE, Message(role="assistant", content=_ANSWERS_AGAIN)]
_MARKING = """
{%- if MESSAGE['role'] == 'assistant' %}
    {%- set header = HEADER if turn.startswith(HEADER) else '' %}
    {%- set reply = turn[header | length:]STRIP %}
    {{- header }}{% generation %}{{ reply }}{% endgeneration %}{{ turn[(header + reply) | length:] }}
{%- else %}
    {{- turn }}
{%- endif %}"""


def has_generation_tag(source: str) -> bool:
    return "generation" in source and bool(_TAG.search(source))


def with_generation_tag(
    template: Template, variables: Mapping[str, Any], closer: str
) -> str | None:
    """The mended source, or None if no loop could be changed so. `closer` is what ends a reply, if any."""
    chat = template.probe().suited(_TWO_REPLIES)
    for source in _candidates(template, variables, closer):
        with suppress(TemplateError):
            mended = Template(source)
            [marked] = mended.render_many([(chat, False, variables)])
            if _marks_the_replies(marked, closer) and _renders_alike(template, mended, variables):
                return source
    return None


def _candidates(template: Template, variables: Mapping[str, Any], closer: str) -> Iterator[str]:
    source, probe = template.source, template.probe(variables)
    rendered = template.fill(template.probe().suited(PROBE), False, {**variables, "now": SOME_DAY})
    line = (
        next((span.line for span in rendered.spans if "[1].content" in (span.path or "")), 0) or 0
    )

    def has_the_line(loop: tuple[re.Match[str], re.Match[str]]) -> bool:
        return (
            source.count("\n", 0, loop[0].start())
            < line
            <= source.count("\n", 0, loop[1].end()) + 1
        )

    # The header is what a generation prompt adds, as far as a past reply has it too.
    closed, opened = probe.after_question
    header, before = opened.removeprefix(closed), probe.turns.before_reply if probe.turns else ""
    headers = (header[:end] for end in range(len(header), -1, -1))
    header = next(each for each in headers if each in before)
    for start, end in sorted(
        _loops(source), key=lambda loop: (not has_the_line(loop), loop[0].start())
    ):
        marking = _MARKING.replace("MESSAGE", start[2]).replace("STRIP", ".rstrip()" * bool(closer))
        marking = marking.replace("HEADER", json.dumps(header, ensure_ascii=False))
        # Each new tag takes over how the old one beside it trimmed white space.
        body = f"{{% set turn {start[3]}{source[start.end() : end.start()]}{end[1]} endset %}}"
        yield source[: start.end()] + body + marking + source[end.start() :]


def _loops(source: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """The two tags of each for loop."""
    opened = []
    for tag in _LOOP_TAG.finditer(source):
        if tag[2]:
            opened.append(tag)
        elif opened:
            yield opened.pop(), tag


def _marks_the_replies(marked: Marked | TemplateError, closer: str) -> bool:
    """Whether each reply is marked with its closer, and no question is."""
    if isinstance(marked, TemplateError):
        return False
    parts = [marked.text[start:end] for start, end in marked.generated]
    return len(parts) == 2 and all(
        reply in part
        and ASKS not in part
        and ASKS_AGAIN not in part
        and _is_closed(part, reply, closer)
        for part, reply in zip(parts, (ANSWERS, _ANSWERS_AGAIN), strict=True)
    )


def _is_closed(part: str, reply: str, closer: str) -> bool:
    """The last reply must have the closer. An earlier one may have another, as in gpt-oss."""
    after = part.partition(reply)[2]
    return closer in after if reply == _ANSWERS_AGAIN else bool(after) or not closer


def _renders_alike(old: Template, new: Template, variables: Mapping[str, Any]) -> bool:
    """Whether the two write the same text for every sample chat, in both engines' Jinja."""
    chats: list[ToRender] = [
        (as_messages(body), opens, {**variables, "tools": body.get("tools")})
        for body in (*REQUESTS.values(), {"messages": _TWO_REPLIES})
        for opens in (False, True)
    ]

    def texts(template: Template) -> Sequence[str | None]:
        results = [each for d in DIALECTS for each in template.in_dialect(d).render_many(chats)]
        return [each.text if isinstance(each, Marked) else None for each in results]

    return texts(old) == texts(new)
