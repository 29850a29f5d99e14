"""How long each widget takes to redraw after a change that does not run the model. There is no peer."""

import timeit
from collections.abc import Callable, Iterator
from itertools import cycle
from statistics import median
from typing import Any

from llmlab.bench.measure import REPEATS, Result
from llmlab.bench.stages import ordinary_text
from llmlab.context import Context
from llmlab.doctor.diagnosis import diagnose
from llmlab.experiments.comparison import compare
from llmlab.experiments.sweep import sweep
from llmlab.model import Model
from llmlab.prompts.diff import diff_prompts
from llmlab.widgets import explore

LONG = 10_000  # tokens


def run(model: Model) -> Iterator[Result]:
    for name, action in _actions(model):
        action()
        seconds = median(timeit.repeat(action, number=1, repeat=REPEATS))
        yield Result(f"Redraw: {name}", 1000 * seconds, "", None, "ms")


def _actions(model: Model) -> Iterator[tuple[str, Callable[[], object]]]:
    text = ordinary_text(LONG * 8)
    long = model.tokenizer.decode(model.tokenizer.encode(text)[:LONG])
    short, whole = (model.prompt([{"role": "user", "content": t}]) for t in (text[:300], long))
    context = Context(model)
    run = context.complete(short, max_tokens=64, ignore_eos=True, seed=0)
    inside = model.activations(short)
    rows = sweep(
        model, "Hi", settings={"top_k": [1, 9]}, seeds=range(4), max_tokens=2, progress=False
    )
    yield "search the vocabulary", _setting(model, lambda w: w.search, "ing", "e")
    yield (
        "type in the tokenizer",
        _setting(model.tokenizer, lambda w: w.text, text[:300], text[:301]),
    )
    yield (
        "edit a message",
        _setting(short, lambda w: w.messages.rows[0].texts[0], text[:301], text[:300]),
    )
    yield (
        "edit a template",
        _setting(diff_prompts(short, short), lambda w: w.left.choice, "llama3", "alpaca"),
    )
    yield f"click one of {LONG:,} tokens", _picking(whole, "token", 5, LONG // 2)
    yield (
        f"edit {LONG:,} tokens",
        _setting(whole, lambda w: w.messages.rows[0].texts[0], long[1:], long),
    )
    weights = model.file.tensors["token_embd.weight"]
    yield "choose a format", _setting(weights, lambda w: w.type, "Q4_K", "Q6_K")
    yield "choose a head", _picking(inside, "head", 1, 0)
    yield "choose a guess", _picking(inside.logit_lens(), "cell", *range(len(short.ids))[-2:])
    yield "move a position", _setting(model.geometry, lambda w: w.position, 7, 9)
    yield "compare a place", _picking(compare(model, model, text[:600]), "place", 1, 2)
    yield "click a reply's token", _picking(run, "step", 1, 2)
    yield "move a sampler", _sliding(run.trace(), "top_p", 0.5, 0.9)
    yield "step through a reply", _setting(run.stopping, lambda w: w.token, 1, 2)
    yield "open a request", _picking(context, "request", 1)
    yield "open a finding", _picking(diagnose(run), "card", 0)
    yield "plot a sweep", _setting(rows, lambda w: w.y, "mean_logprob", "tokens")


def _setting(thing: object, control: Callable[[Any], Any], *values: object) -> Callable[[], None]:
    own, turns = control(explore(thing)), cycle(values)
    return lambda: setattr(own, "value", next(turns))


def _picking(thing: object, kind: str, *numbers: int) -> Callable[[], None]:
    widget, turns = explore(thing), cycle(numbers)
    return lambda: widget.click(kind, next(turns))


def _sliding(trace: object, name: str, *values: float) -> Callable[[], None]:
    stages, turns = explore(trace).stages, cycle(values)
    states = (stages.state | {"values": stages.state["values"] | {name: v}} for v in turns)
    return lambda: setattr(stages, "state", next(states))
