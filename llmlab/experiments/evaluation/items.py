"""The questions of an evaluation, with their right answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from string import ascii_uppercase
from typing import Any

from llmlab.checks import check_text, one_or_many, some_of
from llmlab.errors import InputError, LLMLabError
from llmlab.prompts.images import with_files_read
from llmlab.rows import Rows, as_list
from llmlab.templates.messages import Message, as_messages

COLUMNS = ("prompt", "question", "messages", "answer", "choices")


@dataclass(frozen=True)
class Item:
    question: str  # its prompt, or its last message
    messages: tuple[Message, ...]  # none if it is a raw prompt
    answers: tuple[str, ...]  # any of which is right
    choices: tuple[str, ...]  # none if the answer is to be generated
    given: Mapping[str, Any] = field(repr=False)  # the row itself
    number: int  # among the rows, with those that were left out
    unread: frozenset[str]  # its other columns
    is_ambiguous: bool  # its answer is one choice's number, and another's text


def read_items(what: str, source: Any) -> tuple[list[Item], list[str]]:
    """The items, and a sentence on each row that was left out."""
    items, problems = [], []
    for index, row in enumerate(Rows(what, source, COLUMNS)):
        try:
            if row.problem:
                raise InputError(f"{row.problem}.")
            items.append(_item(row.value, index))
        except LLMLabError as error:
            place = f"Line {row.line:,} of the {what}" if row.line else f"{what}[{index}]"
            problems.append(f"{place} is left out. {error}")
    return items, problems


def _item(row: Any, number: int) -> Item:
    fields = row.items() if isinstance(row, Mapping) else ()
    given = {str(name).strip().lower(): value for name, value in fields if not _is_blank(value)}
    if "answer" not in given or not given.keys() & COLUMNS[:3]:
        has = some_of(list(given), 6) or "nothing"
        raise InputError(
            f"It needs an answer, and a prompt or messages. What is not empty is: {has}."
        )
    messages = tuple(with_files_read(as_messages(as_list(given.get("messages", [])))))
    question = messages[-1].text if messages else given.get("prompt", given.get("question"))
    check_text("Its prompt", question)
    choices = as_list(given.get("choices", []))
    if not isinstance(choices, list | tuple) or len(choices) == 1:
        raise InputError('Its choices must be a list of at least two, such as ["Paris", "Rome"].')
    answers = _answers(given["answer"], choices)
    if not answers or not all(isinstance(each, str | Real) for each in (*choices, *answers)):
        raise InputError("Its answer and its choices must be text or numbers.")
    texts = tuple(map(str, choices))
    if len({text.strip() for text in texts} - {""}) < len(texts):
        raise InputError("One of its choices is empty, or is there twice.")
    right = tuple(texts[_index(each, choices)] if choices else str(each) for each in answers)
    is_ambiguous = any(str(each) in set(texts) - set(right) for each in answers)
    unread = frozenset(given) - {*COLUMNS, ""}
    return Item(str(question), messages, right, texts, row, number, unread, is_ambiguous)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


def _answers(given: Any, choices: Any) -> list[Any]:
    """A cell may hold several as a list of quoted texts. pandas makes 4 into 4.0, beside a blank cell."""
    listed = as_list(given)
    is_texts = isinstance(listed, list) and listed and all(isinstance(each, str) for each in listed)
    answers = (
        [given]
        if isinstance(given, str) and (given in choices or not is_texts)
        else one_or_many(listed)
    )
    is_whole = [
        isinstance(a, float) and a.is_integer() and str(a) not in map(str, choices) for a in answers
    ]
    return [int(each) if whole else each for each, whole in zip(answers, is_whole, strict=True)]


def _index(answer: Any, choices: Any) -> int:
    """Which choice an answer means: by its text, or else by its number from 0, or its letter."""
    texts, text = [str(choice).strip() for choice in choices], str(answer).strip()
    is_index = isinstance(answer, Integral) and all(isinstance(choice, str) for choice in choices)
    numbers, letters = [str(n) for n in range(len(texts))], list(ascii_uppercase[: len(texts)])
    for names in (numbers, texts) if is_index else (texts, numbers, letters):
        if text in names:
            return names.index(text)
    raise InputError(
        f"Its answer, {answer!r:.40}, is none of its choices, nor the letter of one, nor its number from 0."
    )
