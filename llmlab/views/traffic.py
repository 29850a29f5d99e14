"""The requests of a log or a proxy: a table of them all, their faults, and one request in full."""

import json
from dataclasses import asdict
from typing import Any

from markupsafe import Markup

from llmlab.records.log import MOST_CHARACTERS
from llmlab.traffic.request import Request
from llmlab.traffic.session import Session
from llmlab.views.page import fill, page
from llmlab.views.prompt import prompt_view
from llmlab.views.report import SIGNS, finding_json, finding_view
from llmlab.views.requests import use_view
from llmlab.views.round_trip import parsed_view
from llmlab.views.words import cache_story

MOST_ROWS = 50


def session_view(session: Session, picked: int | None = None) -> Markup:
    requests, findings = list(session.requests), session.findings
    place = next((n for n, request in enumerate(requests) if request.number == picked), None)
    table = fill(
        "session",
        session=session,
        url=getattr(session, "url", None),
        requests=requests,
        at=page("requests", len(requests), MOST_ROWS, place),
        picked=picked,
        longest=max((request.length or 1 for request in requests), default=1),
        signs=SIGNS,
    )
    opened = () if picked else {0}  # the open request has cards of its own
    cards = fill("report", report=None, findings=findings, opened=opened, live=False, signs=SIGNS)
    return table + (cards if findings else "") + _remarks(session.notes if requests else ())


def findings_view(request: Request) -> Markup:
    notes = [
        *filter(None, [request.error and f"The server answered: {request.error}"]),
        *request.notes,
    ]
    none = (
        fill("status", line="No fault was found in this request.") if not request.findings else ""
    )
    return Markup().join([none, *map(finding_view, request.findings)]) + _remarks(notes)


def prompt_of_view(request: Request) -> Markup:
    return prompt_view(prompt) if (prompt := request.prompt) else _remarks(request.notes)


def round_trip_of_view(request: Request) -> Markup:
    """The reply as the template would write it, how that is read, and what the next prompt keeps of it."""
    got, reader, prompt = request.reply, request.reader, request.prompt
    if not (got and reader and prompt):
        return _remarks(["No reply to this request is on record."])
    if not (got.message and request.chat):
        return parsed_view(prompt.parse(got.text))
    tokens = reader.tokenizer.tokens(reader.written(request.chat, got.message))
    text = b"".join(token.piece for token in tokens).decode(errors="replace")
    note = "The server parsed this reply. Its text is shown as the template would write it."
    return _remarks([note]) + parsed_view(prompt.parse(text))


def cache_of_view(request: Request) -> Markup:
    use = request.cache
    return use_view(use) if use.cause else fill("status", line=cache_story(use))


def body_of_view(request: Request) -> Markup:
    text = json.dumps(request.body, indent=2, ensure_ascii=False)
    cut = f"\n… and {len(text) - MOST_CHARACTERS:,} more characters" * (len(text) > MOST_CHARACTERS)
    return fill(
        "body",
        exchange={"body": text[:MOST_CHARACTERS] + cut, "route": request.row.route or "the server"},
    )


def heading_view(request: Request) -> Markup:
    return fill("request", request=request)


def request_view(request: Request) -> Markup:
    return heading_view(request) + findings_view(request) + cache_of_view(request)


def _remarks(notes: Any) -> Markup:
    return Markup().join(fill("status", line=note) for note in notes)


def request_line(request: Request) -> str:
    """A request's outcome in one line, for a terminal. It has none of the request's text."""
    use, length = request.cache, request.counts.prompt or request.length
    facts = [f"chat {request.conversation}"] if request.conversation else []
    facts += [f"{length:,} tokens"] if length else []
    if use.reused is not None:
        about = "" if request.counts.reused is not None else "about "
        facts.append(f"{about}{use.reused:,} reused" + (f" ({use.cause})" if use.cause else ""))
    facts += [
        f"{written:,} written" for written in [request.counts.generated] if written is not None
    ]
    facts += [f"ended: {request.ending}"] if request.ending else []
    return f"{request.number:>4}  {request.row.route or '':.60}  {', '.join(facts)}".replace(
        "\n", r"\n"
    )


def session_json(session: Session) -> dict[str, Any]:
    totals = {
        name: getattr(session, name) for name in ("conversations", "tokens", "reused", "reread")
    }
    return {
        **totals,
        "findings": list(map(finding_json, session.findings)),
        "requests": list(map(_request_json, session.requests)),
        "unread": list(map(asdict, session.unread)),
        "notes": session.notes,
    }


def _request_json(request: Request) -> dict[str, Any]:
    own = ("number", "conversation", "length", "forecast", "reread", "ending", "notes")
    cache = {name: getattr(request.cache, name) for name in ("reused", "evaluated", "cause")}
    plain = {name: getattr(request, name) for name in own} | {
        "line": request.row.line,
        "cache": cache,
    }
    return plain | {"findings": list(map(finding_json, request.findings))}
