"""How near a reply came to stopping, and what was sent and held back at one of its steps."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from llmlab import phrases
from llmlab.records.run import Run, Stopping
from llmlab.stopping import StopKind
from llmlab.views.page import fill

PAGE = 200  # steps
WIDTH, HEIGHT, DECADES = 820, 150, 8  # the chart, which goes down to 10 ** -DECADES
MOST_CHARACTERS = 1500


def stopping_view(stopping: Stopping, picked: int | None = None) -> Markup:
    """The page of the reply that has the step `picked`: by default, the last."""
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
        earlier=earlier if len(earlier) <= MOST_CHARACTERS else "…" + earlier[-MOST_CHARACTERS:],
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
    """The stop string, and anything after it in its last token."""
    if run.stop.kind != StopKind.WORD:
        return ""
    whole = b"".join(step.token.printed for step in run.steps).decode(errors="replace")
    return whole[len(run.text) :]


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
