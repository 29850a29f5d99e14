"""Sentences and figures that the terminal and the notebook share."""

from llmlab.engine.cache_use import CacheUse, Cause
from llmlab.engine.origins import Spelling
from llmlab.engine.run import Run
from llmlab.stopping.rules import StopKind
from llmlab.templates.rendered import Span
from llmlab.tokenizer.token import Token


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(share: float) -> str:
    """Only certainty reads as 100%, and only impossibility as 0%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def why_stopped(run: Run) -> str:
    after = f"after {count(len(run.steps), 'token')}"
    match run.stop.kind:
        case StopKind.EOS:
            token = run.steps[-1].token
            return f"Stopped {after}, on the end token {token.text} (id {token.id})."
        case StopKind.WORD:
            return f"Stopped {after}, on the stop string {run.stop.word!r}, which is cut off."
        case StopKind.LIMIT:
            return f"Cut off {after}, at the token limit. The model had not written an end token."
        case StopKind.CONTEXT:
            return f"Cut off {after}: prompt and reply fill the context of {run.request.n_ctx:,}."
        case StopKind.CANCELLED:
            return f"Cancelled {after}."


def cache_story(use: CacheUse) -> str:
    figures = f"Reused {count(use.reused, 'token')} of the prompt and evaluated {use.evaluated:,}"
    match use.cause:
        case Cause.COLD:
            return f"{figures}: the cache was empty."
        case Cause.EXTENDED:
            return f"{figures}: the prompt goes on from what was cached."
        case Cause.REPEATED:
            return f"{figures}: all of it was cached, but the last token must run to give logits."
        case Cause.EDITED:
            return f"{figures}: it differs from what was cached at position {use.reused:,}."


def origin(of: Token | Span) -> str:
    if isinstance(of, Token) and of.start is None:
        return "added by the tokenizer"
    if of.line is None:
        return "of unknown origin"
    if of.path:
        return f"{of.path}, printed on line {of.line}"
    return f"{'computed on' if isinstance(of, Span) and of.computed else 'template'} line {of.line}"


def spelling_story(spelling: Spelling) -> str:
    token = spelling.token
    verdict = "The model reads it" if spelling.is_read else "It stays text; llama.cpp would read it"
    return f"{token.path} spells {token.text}. {verdict} as control token {token.id}."
