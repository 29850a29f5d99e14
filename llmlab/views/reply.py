"""A reply as tokens coloured by probability, the alternatives at one, and how near it came to stopping."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from llmlab import phrases
from llmlab.phrases import count
from llmlab.records.run import Run, Stopping
from llmlab.records.step import Step
from llmlab.stopping import StopKind
from llmlab.views import words
from llmlab.views.page import fill

MOST_CHARACTERS = 20_000
BANDS = (  # a style, the least probability that gets it, and its label
    ("sure", 0.9, "90% or more"),
    ("likely", 0.5, "50 to 90%"),
    ("unsure", 0.1, "10 to 50%"),
    ("rare", 0.0, "under 10%"),
)
PAGE = 200  # steps in the chart of stop probabilities
WIDTH, HEIGHT, DECADES = 820, 150, 8  # that chart, which goes down to 10 ** -DECADES
REPLAYED_CHARACTERS = 1500


def run_view(run: Run, picked: int | None = None) -> Markup:
    sentences = [
        run.why_stopped,
        _left_out(run),
        f"It ran with {', and '.join(run.changes)}." if run.changes else "",
        _constraint_story(run),
        _message_story(run),
        words.cache_story(run.cache),
        words.unused_story(run.sampling),
    ]
    # Tokens cut most other scripts into bytes, or put their letters in the wrong order.
    is_garbled = any(char.isalpha() and not char.isascii() for char in run.text)
    text = run.text[-MOST_CHARACTERS:] if is_garbled else ""
    view = _steps(run.steps, sentences, picked, clickable=True, after=gist(run, 100), text=text)
    view = Markup().join(fill("remark", note=note) for note in run.notes) + view
    return view if picked is None else view + _alternatives(run, picked)


def gist(run: Run, length: int = 40) -> str:
    """The end of the last message or of the raw prompt, on one line."""
    chat = run.prompt.chat
    asked = chat.messages[-1].text if chat and chat.messages else run.prompt.text
    text = " ".join(asked[-5 * length :].split())
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _left_out(run: Run) -> str:
    if (run.length or 0) <= len(run.steps):
        return ""
    return f"The server sent them as {count(len(run.steps), 'piece')}, so some tokens are unknown."


def _constraint_story(run: Run) -> str:
    """How often a grammar or a budget overruled the model, and how much probability it took."""
    masks = ("grammar", "reasoning_budget")
    kept = [
        min(stage.mass for stage in own)
        for step in run.steps
        if (own := [s for s in step.samplers if s.name in masks])
    ]
    if not kept:
        return ""
    overruled = sum(step.alternatives[0].removed_by in masks for step in run.steps)
    return (
        f"A mask held {count(len(kept), 'step')}, and forbade the model's first choice at {overruled:,}. "
        f"On average it took away {phrases.percent(1 - sum(kept) / len(kept))} of the probability."
    )


def _message_story(run: Run) -> str:
    reply = run.reply
    parts = ["a thought"] * bool(reply.reasoning)
    parts += [
        count(len(each), name)
        for each, name in ((reply.tool_calls, "tool call"), (reply.problems, "problem"))
        if each
    ]
    return f"As a message it has {' and '.join(parts)}: see run.reply." if parts else ""


def growing_view(steps: Sequence[Step], status: str) -> Markup:
    """A reply that is still being generated."""
    return _steps(steps, [status], picked=None, clickable=False)


def _steps(
    steps: Sequence[Step],
    sentences: list[str],
    picked: int | None,
    clickable: bool,
    after: str = "",
    text: str = "",
) -> Markup:
    options = {"sentences": sentences, "picked": picked, "clickable": clickable}
    return fill("reply", steps=steps, bands=BANDS, band=_band, after=after, text=text, **options)


def least_likely_step(run: Run) -> int | None:
    """The index of the least likely token, where the reply could most easily have gone another way."""
    known = [i for i, step in enumerate(run.steps) if not math.isnan(step.logprob)]
    return min(known, key=lambda i: run.steps[i].logprob, default=None)


def _alternatives(run: Run, index: int) -> Markup:
    step = run.steps[index]
    choices = dict.fromkeys([*step.alternatives, step.choice])
    return fill("alternatives", step=step, index=index, choices=choices)


def _band(probability: float) -> str:
    return next((name for name, floor, _ in BANDS if probability >= floor), "unknown")


def stopping_view(stopping: Stopping, picked: int | None = None) -> Markup:
    """The stop probability at each step, and the text sent and held back at `picked` (or the last)."""
    run = stopping.run
    picked = len(run.steps) - 1 if picked is None else picked
    shown = range(len(run.steps))[max(picked, 0) // PAGE * PAGE :][:PAGE]
    pitch = WIDTH / max(len(shown), 1)
    steps = [
        (index, run.steps[index], round((n + 0.5) * pitch, 1)) for n, index in enumerate(shown)
    ]
    earlier = "".join(step.text for step in run.steps[:picked])
    return fill(
        "stopping",
        run=run,
        steps=steps,
        pitch=round(pitch, 2),
        height=_height,
        ticks=[(_height(10.0**-n), _tick(n)) for n in range(0, DECADES + 1, 2)],
        picked=picked,
        earlier=earlier
        if len(earlier) <= REPLAYED_CHARACTERS
        else "…" + earlier[-REPLAYED_CHARACTERS:],
        cut=_cut(run) if picked == run.stop.step else "",
        sentences=[run.why_stopped, _closest(stopping)],
        rules=stop_rules(run),
    )


def _height(probability: float) -> float:
    decades = -math.log10(probability) if probability > 0 else DECADES
    return round(HEIGHT * min(decades / DECADES, 1), 1)


def _tick(decades: int) -> str:
    return {0: "100%", 2: "1%", DECADES: f"≤1e-{DECADES}"}.get(decades, f"1e-{decades}")


def _cut(run: Run) -> str:
    """The text that was cut from the reply: the stop string, and the rest of its last token."""
    if run.stop.kind != StopKind.WORD:
        return ""
    whole = b"".join(run.request.rules.printed(step.token) for step in run.steps)
    return whole.decode(errors="replace")[len(run.text) :]


def _closest(stopping: Stopping) -> str:
    run, index = stopping.run, stopping.closest
    if index is None or run.stop.kind == StopKind.EOS or not run.steps[index].stops:
        return ""
    step = run.steps[index]
    if step.is_reported:
        fate = "What the samplers left of it is unknown."
    elif not step.stop_chance and step.stops[0].removed_by:
        fate = "None was left after the samplers."
    else:
        fate = f"After the samplers it had {phrases.chance(step.stop_chance)}."
    given = phrases.chance(step.stop_probability)
    return f"A stop token came closest at token {index + 1:,}, with {given}. {fate}"


def stop_rules(run: Run) -> Sequence[str]:
    rules = run.request.rules
    listed = [phrases.count(len(rules.ids), "stop token"), *map(repr, rules.words[:8])]
    listed += [f"{len(rules.words) - 8} more strings"] * (len(rules.words) > 8)
    if rules.max_tokens is not None:
        listed.append(f"a limit of {rules.max_tokens:,}")
    return listed + ([] if rules.room is None else [f"room for {rules.room:,} in the context"])
