"""A reply, as tokens coloured by probability, and the alternatives at one of them."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from llmlab.phrases import count
from llmlab.records.run import Run
from llmlab.records.step import Step
from llmlab.views import words
from llmlab.views.page import fill

MOST_CHARACTERS = 20_000
BANDS = (  # a style, the least probability that gets it, and its label
    ("sure", 0.9, "90% or more"),
    ("likely", 0.5, "50 to 90%"),
    ("unsure", 0.1, "10 to 50%"),
    ("rare", 0.0, "under 10%"),
)


def run_view(run: Run, picked: int | None = None) -> Markup:
    sentences = [
        run.why_stopped,
        _left_out(run),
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
    """What was asked last."""
    chat = run.prompt.chat
    asked = chat.messages[-1].text if chat and chat.messages else run.prompt.text
    text = " ".join(asked[-5 * length :].split())
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _left_out(run: Run) -> str:
    if (run.length or 0) <= len(run.steps):
        return ""
    return f"The server sent them as {count(len(run.steps), 'piece')}, so some tokens are unknown."


def growing_view(steps: Sequence[Step], status: str) -> Markup:
    """A reply that is still being made."""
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
    """Where the reply could most easily have gone another way."""
    known = [i for i, step in enumerate(run.steps) if not math.isnan(step.logprob)]
    return min(known, key=lambda i: run.steps[i].logprob, default=None)


def _alternatives(run: Run, index: int) -> Markup:
    step = run.steps[index]
    choices = dict.fromkeys([*step.alternatives, step.choice])
    return fill("alternatives", step=step, index=index, choices=choices)


def _band(probability: float) -> str:
    return next((name for name, floor, _ in BANDS if probability >= floor), "unknown")
