"""Checking every row of a data set. Of each row, only its length and its kinds of fault are kept."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.checks import check_count, some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import INFO, WARNING, Evidence, Finding, is_python, setting
from llmlab.doctor.training import kinds
from llmlab.doctor.training.faults import Judge
from llmlab.doctor.training.generation_tag import has_generation_tag, with_generation_tag
from llmlab.doctor.training.kinds import Fault, Kind
from llmlab.doctor.training.shapes import Example, read_examples, unread_columns
from llmlab.doctor.training.trainer import Loss, Trained, Trainer
from llmlab.errors import FileError, InputError, LLMLabError, gathering_warnings
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.phrases import count, percent
from llmlab.progress import Progress
from llmlab.rows import Row, Rows
from llmlab.templates.environment import OLLAMA
from llmlab.tokenizer.token import Token

BATCH_ROWS, BATCH_SIZE = 200, 2**22
KEPT = 50  # rows of each kind, from data that cannot be read a second time
NAMED = 5  # rows, in a finding's message


@dataclass(frozen=True)
class TrainingRow:
    """One row as the trainer sees it."""

    index: int
    line: int | None  # in its file
    tokens: tuple[Token, ...] = field(repr=False)
    mask: tuple[bool, ...] = field(repr=False)  # which of them count in the loss
    loss: str = field(repr=False)  # the same, in words
    findings: tuple[Finding, ...]
    limit: int | None = field(repr=False)
    model: Any = field(repr=False)
    rejected: "TrainingRow | None" = field(default=None, repr=False)  # of a preference pair

    def losses(self) -> Floats:
        """[tokens]: minus the model's log-probability of each. NaN for the first, and past the limit."""
        ids = [token.id for token in self.tokens[: self.limit]][: self.model.trained_length]
        losses = np.full(len(self.tokens), np.nan, np.float32)
        if len(ids) > 1:
            rows = (row for logits in self.model.logits_in_batches(ids[:-1]) for row in logits)
            losses[1 : len(ids)] = [
                -log_softmax(row)[id] for row, id in zip(rows, ids[1:], strict=True)
            ]
        return losses


class DataSet:
    """The doctor's record of the training examples. `examples[3]` is one row, with its mask."""

    def __init__(self, exam: Exam, rows: Rows) -> None:
        self.name = rows.path.name if rows.path else "The data set"
        self.model = exam.model
        self.limit = exam.given.n_ctx  # the trainer's maximum length
        with suppress(FileError):
            self.limit = self.limit or exam.model.trained_length
        self._exam, self._rows, self._trainer = exam, rows, Trainer(exam)
        self._judge = Judge(self._trainer, self.limit)
        self._lengths, self._lines = array("i"), array("i")
        # For each kind of fault, the first row's evidence and all the rows.
        self._found: dict[Kind, tuple[Evidence, array[int]]] = {}
        self._unread: set[str] = set()  # columns
        self._kept: dict[int, Row] = {}
        self._losses: Counter[Loss] = Counter()  # rows
        self._learnt = self._tokens = self._unmasked_chats = self._not_chats = 0
        with Progress("Examples", rows.total, rows.unit, True, brief=True) as bar:
            for batch in _batches(rows):
                for row, examples, found in self._check(batch):
                    self._count(row, examples, found)
                bar.advance(sum(row.size for row in batch))

    def __repr__(self) -> str:
        return f"<DataSet: {self.summary}>"

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> TrainingRow:
        check_count("The row's index", index, low=-len(self), high=len(self) - 1)
        index = int(index) % len(self)
        if not (self._rows.can_repeat or index in self._kept):
            raise InputError(
                "That row was not kept, since its data can be read only once. Give a list or a file."
            )
        with gathering_warnings():
            [checked] = self._check([self._kept.get(index) or self._rows[index]])
        return self._shown(index, *checked)

    def __iter__(self) -> Iterator[TrainingRow]:
        if not self._rows.can_repeat:
            return map(self.__getitem__, range(len(self)))
        checked = (each for batch in _batches(self._rows) for each in self._check(batch))
        return (
            self._shown(index, *each)
            for index, each in zip(range(len(self)), checked, strict=False)
        )

    def _shown(
        self, index: int, row: Row, examples: list[Trained], found: dict[Kind, Any]
    ) -> TrainingRow:
        findings = tuple(
            self._finding(kind, evidence(), [index]) for kind, evidence in found.items()
        )

        def shown(trained: Trained, rejected: TrainingRow | None = None) -> TrainingRow:
            tokens, mask = tuple(self._exam.tokenizer.tokens(trained.ids)), tuple(trained.mask)
            facts = (str(trained.loss), findings, self.limit, self._exam.model, rejected)
            return TrainingRow(index, row.line, tokens, mask, *facts)

        first, *others = examples or [Trained(Example())]
        return shown(first, shown(others[0]) if others else None)

    @property
    def lengths(self) -> Ints:
        """[rows]: each one's tokens, before any cut. 0 if it could not be read."""
        return np.array(self._lengths)

    def place(self, index: int) -> str:
        """Where a row is: its index, and in a file its line."""
        return f"examples[{index}]" + f" (line {self._lines[index]:,})" * bool(self._lines[index])

    @property
    def summary(self) -> str:
        """The number of rows, their lengths, and what the loss covers."""
        text, lengths = f"{self.name} has {count(len(self), 'row')}", self.lengths[self.lengths > 0]
        if not len(lengths):
            return f"{text}."
        text += f", of {lengths.min():,} to {lengths.max():,} tokens"
        text += f", against a limit of {self.limit:,}." if self.limit else "."
        several = len(self._losses) > 1
        covers = (
            f"{loss}" + f" in {count(n, 'row')}" * several for loss, n in self._losses.items()
        )
        share = percent(self._learnt / self._tokens)
        unread = f" These columns are not read: {some_of(sorted(self._unread), 8)}." * bool(
            self._unread
        )
        return f"{text} The loss covers {', and '.join(covers)}: {share} of the tokens.{unread}"

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """One for each kind of fault. Its `rows` are the indices of all that have it."""
        found = (self._finding(kind, *rest) for kind, rest in self._found.items())
        return (*self._of_the_whole(), *found)

    @cached_property
    def mended_template(self) -> str | None:
        """The template with {% generation %} added. None if it has that, or could not be mended."""
        exam = self._exam
        with suppress(LLMLabError), gathering_warnings():
            template = self._trainer.model.template
            if template.dialect != OLLAMA and not has_generation_tag(template.source):
                closer = exam.enders[0].text if exam.enders else ""
                return with_generation_tag(template, exam.variables, closer)
        return None

    def _check(self, batch: Sequence[Row]) -> Iterator[tuple[Row, list[Trained], dict[Kind, Any]]]:
        """Each row, with what the trainer makes of it, and its faults."""
        read = [self._read(row) for row in batch]
        trained = iter(self._trainer.prepare([each for examples, _ in read for each in examples]))
        for row, (examples, problems) in zip(batch, read, strict=True):
            own = [next(trained) for _ in examples]
            problems += [fault for each in own for fault in self._judge.faults(each)]
            if len(own) == 2 and own[0].ids and own[1].ids:
                if own[0].ids == own[1].ids:
                    problems.append((kinds.NO_PREFERENCE, kinds.said("The two have the same ids")))
                elif own[0].example.messages[:-1] != own[1].example.messages[:-1]:
                    problems.append(
                        (kinds.OTHER_PROMPTS, kinds.said("They differ before the reply"))
                    )
            yield row, own, dict(reversed(problems))  # each kind's first

    def _read(self, row: Row) -> tuple[list[Example], list[Fault]]:
        kind, problem = kinds.UNREADABLE, row.problem
        if not problem:
            try:
                return read_examples(row.value, self._exam.tokenizer), []
            except LLMLabError as error:
                kind, problem = kinds.MISSHAPEN, str(error)
        return [], [(kind, lambda: Evidence(problem.rstrip(".")))]

    def _count(self, row: Row, examples: list[Trained], found: dict[Kind, Any]) -> None:
        index = len(self)
        self._lengths.append(max((len(each.ids) for each in examples), default=0))
        self._lines.append(row.line or 0)
        for each in (each for each in examples if each.ids):
            self._learnt += sum(each.mask[: self.limit])
            self._tokens += len(each.mask[: self.limit])
        if examples and (first := examples[0]).ids:
            self._losses[first.loss] += 1
            is_asked = self._exam.given.assistant_only_loss
            if first.loss is Loss.ALL or (first.loss is Loss.COMPLETION and is_asked):
                is_chat = bool(first.example.messages) and first.example.text is None
                self._unmasked_chats += is_chat
                self._not_chats += not is_chat
            if len(self._unread) < KEPT:
                self._unread |= unread_columns(row.value)
        for kind in reversed(found):
            if kind not in self._found:
                self._found[kind] = found[kind](), array("i")
            self._found[kind][1].append(index)
        if (
            not self._rows.can_repeat
            and min([index, *(len(self._found[k][1]) for k in found)]) <= KEPT
        ):
            self._kept[index] = row

    def _finding(self, kind: Kind, evidence: Evidence, rows: Sequence[int]) -> Finding:
        message = f"{self.place(rows[0])} {kind.what}."
        if more := len(rows) - 1:
            lines = bool(self._lines[rows[0]])
            named = ", ".join(str(self._lines[i] if lines else i) for i in rows[1 : NAMED + 1])
            where = f"{'line' if lines else 'row'}{'s' * (more > 1)} {named}{' and so on' * (more > NAMED)}"
            message += f" So do {more:,} more of the {len(self):,}: {where}."
        lines_of = array("i", (self._lines[i] for i in rows if self._lines[i]))
        return Finding(kind.code, WARNING, message, evidence, kind.fix, rows=rows, lines=lines_of)

    def _of_the_whole(self) -> Iterator[Finding]:
        if not len(self):
            message = f"{self.name} has no rows, so there is nothing to learn."
            yield Finding(
                "example-invalid", WARNING, message, Evidence("It is empty"), "Give it some."
            )
        is_asked = self._exam.given.assistant_only_loss
        if is_asked and self._not_chats:
            message = f"Assistant-only loss has no effect on {count(self._not_chats, 'row')}."
            evidence = Evidence("Only a row of messages goes through the template")
            fix = f"Give those rows as messages, or use {setting('reply_marker')}."
            yield Finding("mask-mismatch", WARNING, message, evidence, fix)
        if not self._unmasked_chats or is_asked is False:
            return
        with suppress(LLMLabError):
            if has_generation_tag(self._trainer.model.template.source):
                return  # these rows have their own text or ids
        message = (
            "The template has no {% generation %}, so transformers cannot tell the replies from the rest. "
            "With assistant-only loss, a trainer fails or learns nothing. Without it, the model also "
            "learns to write the prompts."
        )
        how = "report.examples.mended_template" if is_python() else "--fix-template FILE"
        fix = f"Train with the mended template: {how}. It renders the same text, and marks each reply."
        if self.mended_template is None:
            fix = f"Put {{% generation %}} round each reply and its closer, or use {setting('reply_marker')}."
        evidence = Evidence(f"No reply is marked in {count(self._unmasked_chats, 'chat')}")
        yield Finding("mask-mismatch", WARNING if is_asked else INFO, message, evidence, fix)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, size = list[Row](), 0
    for row in rows:
        batch.append(row)
        if len(batch) == BATCH_ROWS or (size := size + row.size) > BATCH_SIZE:
            yield batch
            batch, size = [], 0
    yield batch


def training_findings(exam: Exam) -> Iterator[Finding]:
    if (rows := exam.given.examples) is not None:
        exam.dataset = DataSet(exam, rows)
        exam.facts.append(exam.dataset.summary)
        yield from exam.dataset.findings
