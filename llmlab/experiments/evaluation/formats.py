"""A prompt format: all about a question's wording that should not matter."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from llmlab.checks import check_count, check_names, check_text, one_or_many
from llmlab.errors import InputError
from llmlab.experiments.evaluation.items import Item
from llmlab.prompts.header import Header
from llmlab.prompts.markers import probe_for
from llmlab.templates.loading import TemplateLike
from llmlab.templates.messages import Message

OWN = "own"  # as a template's name: the model's
CASES = {"upper": str.upper, "lower": str.lower, "title": str.title}
_USUAL_VARIATIONS = {
    "separator": [": ", ":\n", " - "],
    "case": [None, "upper"],
    "space": ["\n", " "],
}


@dataclass(frozen=True)
class Format:
    """How an item becomes a prompt. With the defaults, it stays as it stands.

    With `labels=("Q", "A")`, a question is written as Q + separator + question + space + A + separator.
    """

    name: str | None = None
    template: TemplateLike | None = None  # or "own". It makes a raw prompt a user's message
    system: str | None = None
    shots: int | None = None  # how many solved examples come first: by default, all that are given
    order: int | None = None  # a seed that shuffles those
    labels: tuple[str, str] | None = None
    separator: str = ": "
    space: str = "\n"
    between: str = "\n\n"  # one example and the next, in a raw prompt
    case: str | None = None  # of the labels: "upper", "lower" or "title"

    def __post_init__(self) -> None:
        if self.labels is not None:
            if len(one_or_many(self.labels)) != 2:
                raise InputError('labels must be two texts, such as ("Question", "Answer").')
            object.__setattr__(self, "labels", tuple(self.labels))
        elif (self.separator, self.space, self.case) != (Format.separator, Format.space, None):
            raise InputError(
                'separator, space and case need labels, such as labels=("Question", "Answer").'
            )
        for text in (
            self.name or "",
            self.system or "",
            *(self.labels or ()),
            self.separator,
            self.space,
            self.between,
        ):
            check_text("Each text of a format", text)
        for name in ("shots", "order"):
            check_count(name, getattr(self, name) or 0)
        check_names("case", [self.case or "upper"], CASES)

    def vary(self, **choices: Iterable[Any]) -> list["Format"]:
        """Every combination of these values for its fields. With none: 12, of separators, case and spaces."""
        check_names("field of a format", choices, _FIELDS)
        base = self if self.labels or choices else replace(self, labels=("Question", "Answer"))
        lists = {
            name: one_or_many(values) for name, values in (choices or _USUAL_VARIATIONS).items()
        }
        changes = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
        return [replace(base, **each, name=_in_words(each, self.name)) for each in changes]

    def ask(self, item: Item, shots: Sequence[Item]) -> str | list[Message]:
        """The raw prompt, or the messages."""
        if (self.shots or 0) > len(shots):
            raise InputError(
                f"A format has {self.shots} shots, and shots= or --shots gives {len(shots)}."
            )
        shots = list(shots[: self.shots])
        if self.order is not None:
            random.Random(self.order).shuffle(shots)
        if self.template is None and not any(each.messages for each in (item, *shots)):
            solved = (
                self._written(shot) + self.answer(self._written(shot), shot.answers[0])
                for shot in shots
            )
            return self.between.join(filter(None, [self.system, *solved, self._written(item)]))
        own = [message for message in item.messages[:1] if message.role in ("system", "developer")]
        messages = [Message(role="system", content=self.system)] if self.system is not None else own
        for shot in shots:
            messages += [
                *self._turns(shot),
                Message(role="assistant", content=shot.answers[0].strip()),
            ]
        return [*messages, *self._turns(item)]

    def answer(self, prompt: str, text: str) -> str:
        """An answer as it follows a raw prompt: after a space, unless either has one there."""
        return text if prompt[-1:].isspace() or text[:1].isspace() else f" {text}"

    def model_for(self, model: Any) -> Any:
        """The model, under this format's template."""
        return model if self.template in (None, OWN) else model.with_template(self.template)

    def _written(self, item: Item) -> str:
        if not self.labels:
            return item.question
        first, second = (CASES[self.case](each) if self.case else each for each in self.labels)
        return f"{first}{self.separator}{item.question}{self.space}{second}{self.separator.rstrip(' ')}"

    def _turns(self, item: Item) -> list[Message]:
        turns = [
            m for n, m in enumerate(item.messages) if n or m.role not in ("system", "developer")
        ]
        if not turns:
            return [Message(role="user", content=self._written(item))]
        if self.labels and turns[-1].role == "user" and isinstance(turns[-1]["content"], str):
            turns[-1] = Message(turns[-1], content=self._written(item))
        return turns


_FIELDS = [each.name for each in fields(Format) if each.name != "name"]


def gap_before_reply(model: Header) -> str:
    """The white space that the template puts between its generation prompt and a reply."""
    probe = probe_for(model.template, model.tokenizer, {})
    gap = probe.turns.before_reply.removeprefix(probe.after_question[1]) if probe.turns else ""
    return gap if gap.isspace() else ""


def as_formats(given: Any) -> list[Format]:
    """From formats, dicts of their fields or templates, in a list or in a dict by name. Each gets a name."""
    if isinstance(given, Mapping) and given and given.keys() <= {"name", *_FIELDS}:
        given = [given]  # one format's own fields
    is_named = isinstance(given, Mapping)
    formats = []
    for name, format in (
        given.items() if is_named else ((None, each) for each in one_or_many(given))
    ):
        if isinstance(format, Mapping):
            check_names("field of a format", format, ["name", *_FIELDS])
            format = Format(**format)
        elif not isinstance(format, Format):
            format = Format(template=format)
        changed = {
            n: getattr(format, n) for n in _FIELDS if getattr(format, n) != getattr(Format, n)
        }
        formats.append(
            replace(format, name=str(name or format.name or _in_words(changed) or "as given"))
        )
    names = [format.name for format in formats]
    if not formats:
        raise InputError("formats is empty. Leave it out to take the items as they stand.")
    return [
        replace(f, name=f"{f.name} ({n})") if names.count(f.name) > 1 else f
        for n, f in enumerate(formats, 1)
    ]


def _in_words(changes: Mapping[str, Any], name: str | None = None) -> str:
    def said(field: str, value: Any) -> str:
        if field != "template" or value is None:
            return f"{field}={value!r:.40}"
        is_named = isinstance(value, str | Path) and "{" not in str(value)
        return Path(str(value)).name if is_named else "a template"

    return ", ".join(filter(None, [name, *(said(*pair) for pair in changes.items())]))
