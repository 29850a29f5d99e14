"""A server's recent requests."""

from markupsafe import Markup

from llmlab.records.log import Exchange, Traffic
from llmlab.views.page import fill
from llmlab.views.reply import gist


def traffic_view(traffic: Traffic, picked: int | None = None) -> Markup:
    requests = list(reversed(traffic.requests.numbered().items()))
    return fill("traffic", traffic=traffic, requests=requests, picked=picked, gist=gist)


def exchange_view(exchange: Exchange, number: int | None = None, with_body: bool = True) -> Markup:
    heading = fill("exchange", exchange=exchange, number=number, gist=gist)
    return heading + body_view(exchange) if with_body else heading


def body_view(exchange: Exchange) -> Markup:
    return fill("body", exchange=exchange)


def summary(exchange: Exchange) -> str:
    """One line, for a terminal."""
    facts = [f"{exchange.route} {exchange.status}."]
    if (run := exchange.run) and run.cache.slot is not None:
        use = f"reused {run.cache.reused:,} of {len(run.prompt.tokens):,} ({run.cache.cause})"
        facts.append(f"Slot {run.cache.slot}, {use}.")
    facts += [exchange.error or (run.why_stopped if run else ""), *exchange.warnings]
    return " ".join(facts).replace("\n", r"\n")
