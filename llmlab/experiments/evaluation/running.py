"""`llmlab.evaluate`: every item, in every format, on every model."""

import json
import os
import platform
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from importlib.metadata import version
from itertools import product
from typing import Any

import numpy as np

from llmlab.checks import check_count, check_names, check_takes, check_type, some_of
from llmlab.client.remote import Remote
from llmlab.engine.request import REQUEST_SETTINGS
from llmlab.errors import InputError, LLMLabError, warn
from llmlab.experiments.evaluation.asking import Asker
from llmlab.experiments.evaluation.formats import OWN, Format, as_formats
from llmlab.experiments.evaluation.items import Item, read_items
from llmlab.experiments.evaluation.progress import Done, Outcome
from llmlab.experiments.evaluation.result import Evaluation, Row
from llmlab.experiments.workers import as_executor, each_result, in_words, named_recipes
from llmlab.files import PathLike, as_path
from llmlab.interpret.parts import UserHooks
from llmlab.model import Model
from llmlab.phrases import count
from llmlab.progress import Progress
from llmlab.records.documents import checksum, run_fingerprint
from llmlab.sampling.parsing import name_of
from llmlab.sampling.settings import SETTINGS

Match = Callable[[str, Any], Any] | str | re.Pattern[str] | None
AT_ONCE = 24  # items, which share their forward passes
MOST_NOTES = 5


@dataclass(frozen=True)
class _Task:
    asker: Asker
    items: Mapping[str, Item]  # by their keys
    is_last: bool  # of its asker's


def evaluate(
    model: Any,
    items: Any,
    formats: Any = None,
    *,
    shots: Any = (),
    by_length: bool = False,
    match: Match = None,
    resume: Evaluation | PathLike | None = None,
    executor: Any = None,
    hooks: UserHooks | None = None,
    n_ctx: int = 2048,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """The accuracy of `model` on `items`, in each of the `formats`. It may be several models, or a remote.

    An item has a `prompt` or `messages`, and an `answer`. If it has `choices`, the likeliest is taken:
    by their summed log-probability, or `by_length` by that over their characters. If not, a reply is
    generated under `settings`, and `match` judges it. `shots` are items to show as solved examples.
    `resume` is an interrupted result, or a file in which progress is kept.
    """
    check_names("setting", settings, [*SETTINGS, *REQUEST_SETTINGS])
    check_type("by_length", by_length, bool, "True or False")
    check_count("n_ctx", n_ctx, low=2)
    if isinstance(shots, int):
        raise InputError("shots is the solved items themselves. For how many, use Format(shots=).")
    is_right, executor = _matcher(match), as_executor(executor)
    (asked, notes), (solved, more) = read_items("items", items), read_items("shots", shots)
    if not asked or more:
        raise InputError(
            (more or notes or ["There are no items."])[0].replace(
                " is left out.", " cannot be used."
            )
        )
    notes = [*_some(notes), *_oversights(asked, solved, by_length, match, settings)]
    greedy = {} if "sampling" in settings else {"temperature": 0, "seed": 0}
    settings, formats = {**greedy, "max_tokens": 32, **settings}, as_formats(formats)
    notes += _of_the_formats(formats, asked, solved)
    askers, conditions, keys = [], [], []
    once = uuid.uuid4().hex if hooks else ""  # no hash can tell whether a function is as it was
    for (name, recipe), format in product(named_recipes(model).items(), formats):
        engine = recipe.opened = recipe.opened or recipe.follow()
        if isinstance(engine, Remote) and hooks:
            raise InputError("A server cannot run hooks.")
        if isinstance(engine, Remote) and resume is not None:
            notes.append(
                "Answers from before are kept, though the server may now run another model."
            )
        if isinstance(engine, Model) and engine.parts and not isinstance(resume, Evaluation | None):
            raise InputError(
                f"A file cannot tell whether {engine.parts[0]} has changed. Leave out resume."
            )
        askers.append(Asker(recipe, format, solved, settings, n_ctx, hooks))
        conditions.append(_condition(name, engine, format, len(solved), hooks))
        stem = _hash(
            _identity(engine, format),
            replace(format, name=None),
            solved,
            repr(settings),
            n_ctx,
            once,
        )
        keys.append([_hash(stem, item.question, item.messages, item.choices) for item in asked])
    done = (
        resume.done if isinstance(resume, Evaluation) else Done(as_path(resume) if resume else None)
    )
    failed = _work(askers, asked, keys, done, executor, progress)
    outcomes = [
        [done.get(key) or failed.get(key, Outcome(error="It was not run.")) for key in row]
        for row in keys
    ]
    if failed and all(outcome.error for row in outcomes for outcome in row):
        raise LLMLabError(f"No item could be answered. {next(iter(failed.values())).error}")
    answers = [
        {"format": condition["format"], "model": condition["model"], "item": item.number}
        | _marked(item, outcome, by_length, is_right)
        for condition, row in zip(conditions, outcomes, strict=True)
        for item, outcome in zip(asked, row, strict=True)
    ]
    notes += _summed_up(answers)
    if isinstance(match, str | re.Pattern) and not any(
        re.search(match, a["said"] or "") for a in answers
    ):
        notes.append("The pattern in match is found in no reply.")
    for note in notes:
        warn(note)
    made_with = _made_with(asked, solved, by_length, match, settings)
    files = [
        as_path(each) for each in (items, shots, resume) if isinstance(each, str | os.PathLike)
    ]

    def prompt(row: int, item: int) -> Any:
        return askers[row].prompt(asked[item])

    return Evaluation(
        conditions, asked, answers, tuple(notes), made_with, done, prompt, tuple(files)
    )


def _work(
    askers: Sequence[Asker],
    items: Sequence[Item],
    keys: list[list[str]],
    done: Done,
    executor: Any,
    progress: bool,
) -> dict[str, Outcome]:
    """Add what is still to do to `done`. Gives what failed."""
    tasks, failed = [], dict[str, Outcome]()
    for asker, own in zip(askers, keys, strict=True):
        left = [
            (key, item)
            for key, item in dict(zip(own, items, strict=True)).items()
            if key not in done
        ]
        step = AT_ONCE if items[0].choices or executor else 1
        for at in range(0, len(left), step):
            # An executor's tasks run side by side, so they cannot share a cache.
            tasks.append(
                _Task(
                    replace(asker) if executor else asker,
                    dict(left[at : at + step]),
                    bool(executor) or at + step >= len(left),
                )
            )
    results = each_result(_run, tasks, executor)
    try:
        with Progress(
            "Evaluating", sum(len(task.items) for task in tasks), "items", progress, brief=True
        ) as bar:
            for index, result in results:
                keyed = (
                    dict.fromkeys(tasks[index].items, Outcome(error=result))
                    if isinstance(result, str)
                    else result
                )
                done.add(keyed)
                failed |= {key: outcome for key, outcome in keyed.items() if outcome.error}
                bar.advance(len(keyed))
    except KeyboardInterrupt:
        results.close()
        warn(
            "The evaluation was interrupted. To go on, give this result, or the same file, as resume."
        )
    return failed


def _run(task: _Task) -> dict[str, Outcome]:
    outcomes = task.asker(list(task.items.values()))
    if task.is_last:
        task.asker.free()
    return dict(zip(task.items, outcomes, strict=True))


def _matcher(match: Match) -> Callable[[str, Item], bool]:
    if callable(match):
        check_takes("match", match, ["reply", "row"])
        return lambda text, item: match(text, item.given)
    check_type(
        "match",
        match,
        str | re.Pattern | None,
        "a pattern, or a function of the reply and the item",
    )
    try:
        pattern = re.compile(match or r"(?s).*")
    except re.error as error:
        raise InputError(f"match is not a regular expression: {error}.") from None

    def is_right(text: str, item: Item) -> bool:
        found = pattern.search(text)
        said = found and found[min(pattern.groups, 1)]
        return said is not None and said.strip() in [answer.strip() for answer in item.answers]

    return is_right


def _marked(
    item: Item, outcome: Outcome, by_length: bool, is_right: Callable[[str, Item], bool]
) -> Row:
    said, correct, error = outcome.text, None, outcome.error
    if outcome.scores and not outcome.error:
        lengths = [len(choice) if by_length else 1 for choice in item.choices]
        said = item.choices[int(np.argmax(np.divide(outcome.scores, lengths)))]
        correct = said in item.answers
    elif said is not None:
        try:  # a slip in the user's function must not lose the other answers
            check_type(
                "What match gives",
                verdict := is_right(said, item),
                bool | np.bool_,
                "True or False",
            )
            correct = bool(verdict)
        except Exception as problem:
            error = in_words(problem)
    marks = {"question": item.question, "answer": item.answers[0], "said": said, "correct": correct}
    return marks | {
        "scores": list(outcome.scores),
        "note": outcome.note or None,
        "error": error,
    }


def _oversights(
    items: Sequence[Item],
    shots: Sequence[Item],
    by_length: bool,
    match: Match,
    settings: Mapping[str, Any],
) -> Iterator[str]:
    unused = [*settings] if match is None else [*settings, "match"]
    if unused and all(item.choices for item in items):
        yield (
            "Every item has choices, so nothing is generated, and these have no effect: "
            f"{', '.join(unused)}."
        )
    if not callable(match) and (unread := sorted(set().union(*(item.unread for item in items)))):
        yield f"These columns are not read: {some_of(unread, 8)}. Put all that the model needs in the prompt."
    if ambiguous := sum(item.is_ambiguous for item in items):
        yield (
            f"In {count(ambiguous, 'item')}, the answer is read as a choice's number from 0, though it is "
            "another choice's text too. To mean the text, give it as text."
        )
    if by_length and not any(item.choices for item in items):
        yield "No item has choices, so by_length has no effect."
    shown = {shot.question for shot in shots}
    if leaked := sum(item.question in shown for item in items):
        yield f"The shots give away the answer to {count(leaked, 'item')}."
    if again := len(items) - len({_hash(i.question, i.messages, i.choices) for i in items}):
        yield f"{count(again, 'item')} repeat earlier ones, so the intervals are too narrow."


def _of_the_formats(
    formats: Sequence[Format], items: Sequence[Item], shots: Sequence[Item]
) -> Iterator[str]:
    seen: dict[str, Format] = {}
    for format in formats:
        key = _hash(format.template, [format.ask(item, shots) for item in items[:AT_ONCE]])
        if (first := seen.setdefault(key, format)) is not format:
            yield f"“{first.name}” and “{format.name}” give the same prompts."
            break
    has_system = any(message.role == "system" for item in items for message in item.messages[:1])
    if has_system and any(format.system is not None for format in formats):
        yield "A format's system message replaces the items' own."


def _summed_up(answers: Sequence[Row]) -> Iterator[str]:
    for field, what in (
        ("error", "Missing, and not counted"),
        ("note", "Counted, but with a remark"),
    ):
        if found := [answer for answer in answers if answer[field]]:
            first = (
                f"The first is item {found[0]['item']}, in {found[0]['format']}: {found[0][field]}"
            )
            yield f"{what}: {len(found):,} of {count(len(answers), 'answer')}. {first}"


def _some(notes: list[str]) -> list[str]:
    more = len(notes) - MOST_NOTES
    return [*notes[:MOST_NOTES], f"{more:,} more rows are left out."] if more > 0 else notes


def _condition(
    name: str, engine: Model | Remote, format: Format, shots: int, hooks: UserHooks | None
) -> Row:
    row: Row = {
        "format": format.name,
        "model": name,
        "model_hash": "unknown",
        "kernels": "a server's",
        "changes": None,
    }
    if isinstance(engine, Model):
        row["model_hash"] = run_fingerprint(engine.file)
        row["kernels"] = (
            f"{engine.measuring_kernels.name} to score, {engine.kernels_name} to generate"
        )
        row["changes"] = (
            "; ".join([*engine.changes, *(f"a hook on {n}" for n in hooks or ())]) or None
        )
    row |= {each.name: getattr(format, each.name) for each in fields(format) if each.name != "name"}
    row["template"] = getattr(format.template, "source", format.template and str(format.template))
    return row | {"shots": shots if format.shots is None else format.shots}


def _identity(engine: Model | Remote, format: Format) -> list[Any]:
    """All of a model that an outcome depends on."""
    header = engine.model if isinstance(engine, Remote) else engine
    header = header and format.model_for(header)
    template = [header.chosen_template, header.modelfile] if header else [format.template or OWN]
    if isinstance(engine, Remote):
        return [engine.url, engine.name, *template]
    return [run_fingerprint(engine.file), engine.kernels_name, engine.parts_key, *template]


def _hash(*parts: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Item):
            return [value.question, value.messages, value.answers, value.choices]
        return (
            asdict(value)
            if isinstance(value, Format)
            else getattr(value, "source", None) or repr(value)
        )

    return checksum(json.dumps(parts, default=plain), ())[:32]


def _made_with(
    items: Sequence[Item],
    shots: Sequence[Item],
    by_length: bool,
    match: Match,
    settings: Mapping[str, Any],
) -> Row:
    facts: Row = {name: version(name) for name in ("llmlab", "numpy")} | {
        "python": platform.python_version()
    }
    facts |= {"items_hash": _hash(items), "shots_hash": _hash(shots) if shots else None}
    if any(item.choices for item in items):
        facts["choice_by"] = "log-probability" + " over characters" * by_length
    if not all(item.choices for item in items):
        facts["match"] = (
            name_of(match) if callable(match) else str(getattr(match, "pattern", match or "exact"))
        )
        facts["settings"] = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return facts
