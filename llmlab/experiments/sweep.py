"""A grid of formats, conversations, settings and seeds, with one row for each cell."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice, product
from numbers import Real
from pathlib import Path
from textwrap import shorten
from typing import Any

from llmlab.checks import check_names, check_type, one_or_many, some_of
from llmlab.client.remote import INPUTS, Remote
from llmlab.context import Context
from llmlab.engine.request import REQUEST_SETTINGS
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.experiments.workers import Recipe, as_executor, each_result, in_words, named_recipes
from llmlab.model import Model
from llmlab.progress import Progress
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.loading import TemplateLike
from llmlab.templates.messages import as_messages, transcript
from llmlab.templates.probe import spelled_in, turn_markers

Row = dict[str, Any]
Score = Callable[[Run], Any]
COLUMNS = {"stop": "stop_strings"}  # the column for a setting whose name clashes with a result's
N_CTX = 2048
MAX_CELLS = 100_000
RESULTS = ("text", "stop", "tokens", "prompt_tokens", "mean_logprob", "warning", "error", "prompt")
SOURCES = ("model", "question", "settings")  # so that a row makes sense away from its sweep
MOST_LABEL_WORDS = 4  # a longer line of a template's own is added text, and not a role's label


class Sweep(list[Row]):
    """What `llmlab.sweep` gives: a list of rows, ready for `pandas.DataFrame`."""

    def __getitem__(self, index: Any) -> Any:
        """A slice is a sweep too."""
        found = super().__getitem__(index)
        return Sweep(found) if isinstance(index, slice) else found


def as_rows(given: Any) -> Sweep | None:
    """A Sweep from dicts or a DataFrame, or else None. Each row gets every column that any row has."""
    if hasattr(given, "to_dict") and hasattr(given, "columns"):  # which has turned None into NaN
        records = given.to_dict("records")
        given = [{k: None if _is_nan(v) else v for k, v in row.items()} for row in records]
    if not isinstance(given, list | tuple) or not all(isinstance(row, dict) for row in given):
        return None
    shapes = dict.fromkeys(map(tuple, given))
    axes = [name for shape in shapes if "text" in shape for name in shape[: shape.index("text")]]
    columns = dict.fromkeys([*axes, *(name for shape in shapes for name in shape)])
    return Sweep(row if tuple(row) == tuple(columns) else columns | row for row in given)


def as_sweep(given: object) -> object:
    """A Sweep from sweep rows that were filtered or joined. Anything else is returned unchanged."""
    rows = as_rows(given)
    if rows is None or (rows and not {"text", "stop"} <= rows[0].keys()):
        return given
    lacking = dict.fromkeys(n for n in (*RESULTS, *SOURCES) if rows and n not in rows[0])
    return Sweep(row | lacking for row in rows) if lacking else rows


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


@dataclass(frozen=True)
class Cell:
    recipe: Recipe
    template: TemplateLike | None
    conversation: Any
    settings: Mapping[str, Any]
    n_ctx: int
    score: Score | None
    columns: Sequence[str]  # which a score must not replace
    compares_formats: bool


def sweep(
    model: Any,
    conversations: Iterable[Any] | Mapping[str, Any],
    *,
    formats: Iterable[TemplateLike | None] | Mapping[str, TemplateLike | None] = (None,),
    settings: Mapping[str, Any] | Iterable[Mapping[str, Any]] = ({},),
    seeds: Iterable[int] = (0,),
    score: Score | None = None,
    executor: Executor | None = None,
    n_ctx: int = N_CTX,
    progress: bool = True,
    **fixed: Any,
) -> Sweep:
    """Answer each conversation in each format, under each of the settings and seeds.

    A conversation is messages, or text for one user's message. The format None is the model's own.
    `model` is a model, a source or a remote, or several. Each of the three may be a dict, to name them.
    `settings` is a list of dicts, or a dict of lists for every
    combination, and other arguments are settings for all. `score(run)` gives a number or a dict,
    for more columns. An `executor`'s workers each load the model once, from its source.
    """
    check_type("score", score, (Callable, type(None)), "a function of a run")
    executor, recipes = as_executor(executor), named_recipes(model)
    has_remote = any(recipe.connecting for recipe in recipes.values())
    if has_remote and n_ctx != N_CTX:
        warn("n_ctx has no effect, since a server has a context of its own.")
    choices = _choices(settings)
    varied = list(dict.fromkeys(name for choice in choices for name in choice))
    if "seed" in {*varied, *fixed} or not isinstance(seeds, Iterable):
        raise InputError("Give seeds as a list, such as seeds=[1, 2, 3].")
    if twice := [name for name in varied if name in fixed and all(name in c for c in choices)]:
        raise InputError(f"{twice[0]} is given twice: in settings, and by itself.")
    known = [
        *SETTINGS,
        *REQUEST_SETTINGS,
        *INPUTS,
        "extra" if has_remote else "cache_type",
    ]
    check_names("setting", [*varied, *fixed], known)
    axes: list[list[Any]] = [
        list(recipes.items()),
        _formats(formats),
        _conversations(conversations),
        choices,
        list(islice(seeds, MAX_CELLS + 1)),
    ]
    _check_size(axes)
    for recipe in recipes.values() if executor is None else ():
        recipe.opened = recipe.opened or recipe.follow()  # so that a missing file is one error
    rows, cells = Sweep(), []
    compares_formats = [template for _, template in axes[1]] != [None]
    for (label, recipe), (format, template), (name, conversation), choice, seed in product(*axes):
        own = {"max_tokens": 128, **fixed, **choice, "seed": seed}
        labels = {
            **({"model": label} if len(recipes) > 1 else {}),
            "format": format,
            "conversation": name,
            **{COLUMNS.get(n, n): _label(own.get(n)) for n in varied},
        }
        row = (
            labels
            | {"seed": seed}
            | dict.fromkeys(n for n in (*RESULTS, *SOURCES) if n not in labels)
        )
        others = ", ".join(f"{n}={_label(own[n])!s}" for n in own if n not in (*varied, "seed"))
        taken = [column for column in row if column not in (*SOURCES, "prompt")]
        rows.append(row | {"error": "It was not run.", "settings": others})
        cells.append(
            Cell(recipe, template, conversation, own, n_ctx, score, taken, compares_formats)
        )
    results = each_result(run_cell, cells, executor)
    try:
        for index, result in Progress("Sweep", len(cells), "cells", progress).over(results):
            found: Row = {"error": result} if isinstance(result, str) else {"error": None} | result
            rows[index] |= found | ({"model": rows[index]["model"]} if len(recipes) > 1 else {})
    except KeyboardInterrupt:
        results.close()
        warn("The sweep was interrupted. The cells that had not run say so, as their error.")
    return as_rows(rows) or rows


def run_cell(cell: Cell) -> Row:
    """Generate one cell's row, in a fresh context, so that no result depends on what ran before it."""
    row: Row = {}
    with gathering_warnings() as warnings:
        try:
            engine, given = cell.recipe.open(), cell.conversation
            messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
            row["model"] = engine.name
            row["question"] = transcript(as_messages(messages))
            run = _run(cell, engine, messages)
            row |= _summary(run)
            if cell.score:
                scored = cell.score(run)
                named = scored if isinstance(scored, Mapping) else {"score": scored}
                row |= {f"score_{n}" if n in cell.columns else n: v for n, v in named.items()}
        except Exception as error:
            row["error"] = in_words(error)
    return row | {"warning": " ".join(warnings) or None}


def _run(cell: Cell, engine: Model | Remote, messages: Any) -> Run:
    model = engine.model if isinstance(engine, Remote) else engine
    if isinstance(engine, Remote) and cell.template is None:
        return engine.chat(messages, **cell.settings)
    if model is None:
        raise InputError("A format needs the model's header. Use llmlab.connect(url, model).")
    chosen = model if cell.template is None else model.with_template(cell.template)
    settings = dict(cell.settings)
    tools, variables = settings.pop("tools", None), settings.pop("variables", None)
    prompt = chosen.prompt(messages, tools=tools, variables=variables)
    for remark in confounds(prompt, model) if cell.compares_formats else ():
        warn(remark)
    context = (
        engine
        if isinstance(engine, Remote)
        else Context(chosen, cell.n_ctx, cache_type=settings.pop("cache_type", "F32"))
    )
    return context.complete(prompt, **settings)


def confounds(prompt: Prompt, model: Model) -> Iterator[str]:
    """What the prompt's format does beside formatting, which makes a comparison of formats unfair.

    `model` has its own template, and `prompt` may have been made with another.
    """
    own = [(s, prompt.text[s.start : s.end]) for s in prompt.spans]
    last = max((s.start for s, _ in own if ".content" in (s.path or "")), default=0)
    written = "".join(" " if span.path else text for span, text in own)
    opening = "".join(text for span, text in own if not span.path and span.end <= last)
    for _, marker in spelled_in(opening):
        opening = opening.replace(marker, "\n")
    if added := [line for line in opening.splitlines() if len(line.split()) > MOST_LABEL_WORDS]:
        yield f"This format adds text of its own: {shorten(added[0], 80, placeholder=' …')!r}."
    vocabulary = model.tokenizer.vocabulary
    if absent := [marker for marker in turn_markers(written) if marker not in vocabulary.ids]:
        yield f"The vocabulary lacks its markers {some_of(absent, 4)}, so they are read as text."
    bos, template = vocabulary.role_text("bos"), prompt.template
    opens_turns = bos and re.search(re.escape(bos), "".join(model.templates.values()))
    writes_bos = template and "bos_token" in template.variables and bos not in template.source
    if opens_turns and writes_bos and prompt.text.startswith(bos):
        yield f"It starts with this model's BOS, {bos}, which opens a turn in the model's own format."


def _summary(run: Run) -> Row:
    known = [step.logprob for step in run.steps if not math.isnan(step.logprob)]
    return {
        "text": run.text,
        "prompt": run.prompt.text or None,  # which a server may not report
        "stop": run.stop.kind.value,
        "tokens": run.length,
        "prompt_tokens": run.prompt_tokens,
        # Further digits depend on how many threads did the arithmetic.
        "mean_logprob": round(sum(known) / len(known), 3) if known else None,
    }


def _choices(settings: Any) -> list[Mapping[str, Any]]:
    if isinstance(settings, Mapping):
        values = [
            [v] if isinstance(v, Mapping) else v if isinstance(v, range) else one_or_many(v)
            for v in settings.values()
        ]
        _check_size(values)
        return [dict(zip(settings, each, strict=True)) for each in product(*values)]
    choices = one_or_many(settings)
    for choice in choices:
        check_type("Each of settings", choice, Mapping, "a dict, such as {'temperature': 0}")
    return choices


def _formats(given: Any) -> list[tuple[str, TemplateLike | None]]:
    if isinstance(given, Mapping):
        return list(given.items())

    def name(number: int, template: object) -> str:
        is_named = isinstance(template, str | Path) and "{" not in str(template)
        return "own" if template is None else str(template) if is_named else f"template {number}"

    return [(name(number, each), each) for number, each in enumerate(one_or_many(given))]


def _conversations(given: Any) -> list[tuple[Any, Any]]:
    def is_message(item: object) -> bool:
        return isinstance(item, Mapping) and bool(item.keys() & {"role", "from"})

    if isinstance(given, Mapping) and not is_message(given):
        return list(given.items())
    listed = [given] if is_message(given) else one_or_many(given)
    return list(enumerate([listed] if listed and is_message(listed[0]) else listed))


def _label(value: object) -> object:
    """A setting's value in a form that rows can be grouped by."""
    return value if isinstance(value, Real | str | None) else repr(value)


def _check_size(axes: Sequence[Sequence[object]]) -> None:
    if not 0 < (size := math.prod(map(len, axes))) <= MAX_CELLS:
        least = "at least " * any(len(axis) > MAX_CELLS for axis in axes)
        raise InputError(
            f"The grid has {least}{size:,} cells, and it must have from 1 to {MAX_CELLS:,}."
        )
