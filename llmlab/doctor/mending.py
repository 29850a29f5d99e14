"""Applying the findings' cures to a header, and listing what that changed."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from llmlab.doctor.checklist import OF_A_MODEL, run_checks
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.finding import ERROR, ranked
from llmlab.errors import InputError
from llmlab.gguf.values import to_plain
from llmlab.phrases import count
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.templates.template import FORMATS, named
from llmlab.tokenizer.token import TokenType
from llmlab.tokenizer.vocabulary import PREFIX

MOST_ROUNDS = 12


def mended(first: Exam) -> tuple[Exam, tuple[str, ...]]:
    """One cure at a time, since each can end other faults or uncover them."""
    exam = Exam(first.model, Given(variables=first.given.variables)).after({})
    for _ in range(MOST_ROUNDS):
        left = ranked(f for f in run_checks(exam, OF_A_MODEL) if f.code not in first.given.ignore)
        if not (cure := next((finding.changes for finding in left if finding.changes), None)):
            break
        exam = exam.after(cure)
    changes = tuple(_changes(first, exam))
    if not changes and (faults := [finding for finding in left if finding.severity == ERROR]):
        needs = " ".join(f"For {fault.code}: {fault.fix}" for fault in faults)
        raise InputError(f"Nothing was written, since a repair would have to guess. {needs}")
    return exam, changes


def _changes(first: Exam, exam: Exam) -> Iterator[str]:
    """Each difference from the file as it is stored, which is without any overrides."""
    before = {key: to_plain(value) for key, value in first.as_stored.items()}
    loaded, after = first.after({}).model.file.metadata, exam.model.file.metadata
    for key in dict.fromkeys([*before, *loaded, *after]):
        old, new = before.get(key), after.get(key)
        old = loaded.get(key) if _is_same(old, new) else old  # an override may have been the fault
        if _is_same(old, new):
            continue
        why = ", as it was loaded" if new == loaded.get(key) else ""
        if key == PREFIX + "token_type" and new:
            pairs = enumerate(zip(old or [1] * len(new), new, strict=False))
            for id, (was, now) in ((id, pair) for id, pair in pairs if pair[0] != pair[1]):
                yield f"The type of {exam.vocabulary.texts[id]} (id {id}): {_type(was)} → {_type(now)}"
        elif isinstance(old, list) and isinstance(new, list):
            yield f"{key}: {count(sum(a != b for a, b in zip_longest(old, new)), 'item')}{why}"
        else:
            yield f"{key}: {_shown(exam, key, old)} → {_shown(exam, key, new)}{why}"


def _is_same(a: Any, b: Any) -> bool:
    return a == b or repr(a) == repr(b)  # NaN equals nothing


def _type(code: int) -> str:
    return next((type.name for type in TokenType if type == code), str(code))


def _shown(exam: Exam, key: str, value: Any) -> str:
    if value is None:
        return "none"
    if key.startswith(TEMPLATE_KEY):
        name = next((name for name in FORMATS if named(name).source == value), None)
        return name or f"a template of {count(len(str(value)), 'character')}"
    if key.endswith("_token_id") and isinstance(value, int) and 0 <= value < len(exam.tokenizer):
        return f"{value} ({exam.vocabulary.texts[value]})"
    return f"{value!r:.60}"
