"""The waterfall: what each sampler removed, and what became of the leading tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from llmlab.records.step import TOP, Choice, StageSummary, Step, describe_choices, summarise_stages
from llmlab.sampling.trace import SamplerTrace, Stage
from llmlab.tokenizer.token import Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views import words
from llmlab.views.page import fill

LEADERS, RISERS = 12, 5  # rows: the model's best, and others that the samplers brought up
FALLEN = 4


@dataclass(frozen=True)
class Fall:
    """One stage of the waterfall."""

    stage: StageSummary
    removed: int | None  # None if the size of the vocabulary was not recorded
    mass_before: float
    best_removed: Sequence[Token]


def trace_view(trace: SamplerTrace) -> Markup:
    vocabulary = trace.inputs.vocabulary
    tokens = vocabulary.tokens if isinstance(vocabulary, Tokenizer) else _numbered
    leaders = trace.start.allowed.best(TOP).ids.tolist()
    risers = trace.final.allowed.best(RISERS).ids.tolist()
    fallen = [id for stage in trace.stages for id in _best_removed(trace, stage)]
    choices = describe_choices(trace, list(dict.fromkeys(leaders + risers + fallen)), tokens)
    after = tokens(trace.inputs.recent(12))
    view = _waterfall(choices, summarise_stages(trace, tokens), len(trace.start.allowed), after)
    return view + Markup('<p class="note">{}</p>').format(words.unused_story(trace.sampling))


def step_view(step: Step) -> Markup:
    """The waterfall from a step's recorded summary, which needs no model."""
    if step.is_reported:
        return fill(
            "alternatives", step=step, index=None, choices=step.alternatives or [step.choice]
        )
    choices = list(dict.fromkeys([*step.alternatives, step.choice]))
    return _waterfall(choices, step.samplers, None, taken=step.token)


def _waterfall(
    choices: Sequence[Choice],
    stages: Sequence[StageSummary],
    size: int | None,
    after: Sequence[Token] = (),
    taken: Token | None = None,
) -> Markup:
    risers = sorted(choices, key=lambda choice: -choice.chance)[:RISERS]
    shown = [
        choice
        for index, choice in enumerate(choices)
        if index < LEADERS or choice.token == taken or (choice.chance and choice in risers)
    ]
    return fill(
        "samplers",
        falls=list(_falls(choices, stages, size)),
        size=size,
        rows=[(choice, list(_fate(choice, stages))) for choice in shown],
        after=after,
        taken=taken,
    )


def _falls(
    choices: Sequence[Choice], stages: Sequence[StageSummary], count: int | None
) -> Iterator[Fall]:
    mass = 1.0
    for index, stage in enumerate(stages):
        gone = [choice.token for choice in choices if _last_stage(choice, stages) == index]
        yield Fall(stage, count and count - stage.count, mass, gone[:FALLEN])
        count, mass = stage.count, stage.mass


def _fate(choice: Choice, stages: Sequence[StageSummary]) -> Iterator[float | str]:
    """The token's probability after each stage, or a word where there is no figure."""
    last = _last_stage(choice, stages)
    for index, stage in enumerate(stages):
        if index >= last:
            yield "removed" if index == last else ""
        elif index == len(stages) - 1:
            yield choice.chance
        else:
            yield dict(stage.top).get(choice.token, "lower")


def _last_stage(choice: Choice, stages: Sequence[StageSummary]) -> int:
    """The index of the stage that removed the token. The name is not enough: a sampler may run twice."""
    named = [i for i, stage in enumerate(stages) if stage.name == choice.removed_by]
    return next((i for i in named if choice.token not in dict(stages[i].top)), len(stages))


def _best_removed(trace: SamplerTrace, stage: Stage) -> list[int]:
    is_removed = np.zeros(len(trace.start), bool)
    is_removed[stage.before.allowed.ids], is_removed[stage.kept] = True, False
    return trace.start.where(is_removed).best(FALLEN).ids.tolist() if is_removed.any() else []


def _numbered(ids: Iterable[int]) -> list[Token]:
    """Tokens that show as their ids, for when there is no tokenizer."""
    return [Token(id, str(id).encode(), TokenType.NORMAL) for id in ids]
