"""Requests over time: what each reused from a context's slots, and what a server was asked."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup

from llmlab.prompts.cache_use import CacheUse
from llmlab.records.log import Exchange, Log, Traffic
from llmlab.records.run import Run, shift_story
from llmlab.tokenizer.token import Token
from llmlab.views import words
from llmlab.views.page import fill
from llmlab.views.reply import gist

KINDS = {
    "shared": "of the shared prefix, evaluated once for all slots",
    "reused": "of the prompt, already in the slot",
    "dropped": "of the slot, thrown away",
    "evaluated": "of the prompt, put through the model",
    "unread": "of the prompt, not reached before the request was stopped",
    "generated": "of reply",
}
MEMORIES = {
    "attention": "a key and a value for every token, so they can go back anywhere",
    "windowed": "only the last tokens, so they can go back a little, or to a checkpoint",
    "recurrent": "one state for all the tokens, so they can go back only to a checkpoint",
    "shared": "nothing, since they read an earlier layer's cache",
}
MOST_SLOTS = 8  # past this, only the slot that a request used is drawn


def cache_view(log: Log[Run], picked: int | None = None) -> Markup:
    """A context's slots over time, with the request numbered `picked` (or the latest) in full."""
    runs = log.numbered()
    requests = [(number, run, _groups(run)) for number, run in runs.items()]
    slots = max((len(run.slot_lengths) for run in runs.values()), default=1)
    sizes = [sum(map(len, groups.values())) for *_, groups in requests]
    absent = {name for name in ("shared", "unread") if not any(g[name] for *_, g in requests)}
    return fill(
        "cache",
        requests=requests,
        picked=picked or log.total,
        slots=slots if slots <= MOST_SLOTS else 1,
        longest=max([1, *sizes, *(n for run in runs.values() for n in run.slot_lengths)]),
        kinds={name: text for name, text in KINDS.items() if name not in absent},
        pace=seconds_a_token(runs.values()),
        reused=sum(run.cache.reused for run in runs.values()),
        story=words.cache_story,
        memories=MEMORIES,
        shift_story=shift_story,
    )


def use_view(use: CacheUse) -> Markup:
    return fill("cache_use", use=use, story=words.cache_story(use))


def seconds_a_token(runs: Iterable[Run]) -> float:
    """The fastest prefill among these runs, so that the time saved by the cache is not overstated."""
    return min((r.prompt_seconds / r.cache.evaluated for r in runs if r.cache.evaluated), default=0)


def _groups(run: Run) -> dict[str, Sequence[Token]]:
    tokens, use = [*run.prompt.tokens, *(step.token for step in run.steps)], run.cache
    given = (use.reused or 0) + (use.evaluated or 0)
    whole = max(given + use.unread, len(run.prompt.tokens))
    return {
        "shared": tokens[: use.shared],
        "reused": tokens[use.shared : use.reused],
        "dropped": use.lost,
        "evaluated": tokens[use.reused : given],
        "unread": tokens[given:whole],
        "generated": tokens[whole:],
    }


def traffic_view(traffic: Traffic, picked: int | None = None) -> Markup:
    requests = list(reversed(traffic.requests.numbered().items()))
    return fill("traffic", traffic=traffic, requests=requests, picked=picked, gist=gist)


def exchange_view(exchange: Exchange, number: int | None = None, with_body: bool = True) -> Markup:
    heading = fill("exchange", exchange=exchange, number=number, gist=gist)
    return heading + body_view(exchange) if with_body else heading


def body_view(exchange: Exchange) -> Markup:
    return fill("body", exchange=exchange)


def summary(exchange: Exchange) -> str:
    """A request's outcome in one line, for a terminal."""
    facts = [f"{exchange.route} {exchange.status}."]
    if (run := exchange.run) and run.cache.slot is not None:
        use = f"reused {run.cache.reused:,} of {len(run.prompt.tokens):,} ({run.cache.cause})"
        facts.append(f"Slot {run.cache.slot}, {use}.")
    facts += [exchange.error or (run.why_stopped if run else ""), *exchange.warnings]
    return " ".join(facts).replace("\n", r"\n")
