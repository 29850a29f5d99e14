"""The doctor's report, and the repaired copy that it can write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from llmlab import gguf
from llmlab.doctor.checklist import OF_A_MODEL, run_checks
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.finding import ERROR, INFO, Finding, Severity, ranked
from llmlab.errors import InputError, gathering_warnings
from llmlab.files import PathLike, as_path, check_not_input, check_output
from llmlab.gguf.values import to_plain
from llmlab.model import Model
from llmlab.phrases import count, printable
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.records.run import Run
from llmlab.templates.template import FORMATS, named
from llmlab.tokenizer.token import TokenType
from llmlab.tokenizer.vocabulary import PREFIX

MOST_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class Report:
    """What `llmlab.diagnose` gives. The findings are in order, likeliest cause first."""

    model_name: str
    findings: tuple[Finding, ...]
    facts: tuple[str, ...] = field(repr=False)  # observations that are not faults
    unchecked: tuple[str, ...] = field(repr=False)
    is_partial: bool = field(repr=False)  # whether a check that was due could not be made
    runs: tuple[Run, ...] = field(repr=False)  # those that were diagnosed
    _exam: Exam | None = field(repr=False)
    _diagnose: Callable[[Exam], "Report"] = field(repr=False)

    @property
    def codes(self) -> list[str]:
        """The codes of the errors and warnings."""
        return [finding.code for finding in self.findings if finding.severity != INFO]

    @property
    def notes(self) -> tuple[str, ...]:
        """The facts, and last of all, what was not checked."""
        return (*self.facts, f"Not checked: {'; '.join(self.unchecked)}.")

    @property
    def has_errors(self) -> bool:
        """Whether some finding breaks output in the chosen engine, as the file stands."""
        return any(finding.severity == ERROR for finding in self.findings)

    @property
    def can_repair(self) -> bool:
        """Whether some finding has one right answer, which `repair` would write."""
        return any(finding.changes for finding in self.findings)

    @property
    def summary(self) -> str:
        """The counts of errors and warnings, in a sentence."""
        errors, warned, infos = (sum(f.severity == s for f in self.findings) for s in Severity)
        found = [count(n, kind) for n, kind in ((errors, "error"), (warned, "warning")) if n]
        partly = ", but not all could be checked" if self.is_partial else ""
        nothing = "no fault was found" if self.is_partial else "no errors or warnings"
        more = f", and {count(infos, 'remark')}" if infos else ""
        return f"{self.model_name}: {', '.join(found) or nothing}{more}{partly}."

    def __str__(self) -> str:
        facts = [*(run.why_stopped for run in self.runs), *self.facts]
        parts = ["\n".join([self.summary, *facts]), *map(str, self.findings), self.notes[-1]]
        return printable("\n\n".join(parts))

    def repair(
        self, path: PathLike, *, overwrite: bool = False, progress: bool = False
    ) -> "Repair":
        """Write a copy with the faults mended that have one right answer, and diagnose that.

        It also keeps the template and the overrides that the model was loaded with. The tensors
        are copied byte for byte, and the original is not touched.
        """
        if self._exam:
            check_not_input(
                as_path(path), [*self._exam.model.file.paths, *self._exam.model.file.made_from]
            )
        check_output(as_path(path), overwrite)
        model, changes = self._mended()
        written = model.file.save(path, overwrite=overwrite, progress=progress).absolute()
        copy = Model(gguf.read(written), model.kernels_name, model.memory_budget)
        return self._outcome(copy, changes, written)

    def mend(self) -> "Repair":
        """Like `repair`, but only in memory. It reads no weights, and writes no file."""
        return self._outcome(*self._mended(), path=None)

    def _mended(self) -> tuple[Model, tuple[str, ...]]:
        if self._exam is None and not self.runs:
            raise InputError("The file is too damaged to repair. Download or convert it again.")
        if self._exam is None:
            raise InputError("Repairing needs the model. Use llmlab.Run.load(path, model).")
        if not self._exam.has_model:
            raise InputError("Repairing needs a model. For a template, make each fix by hand.")
        with gathering_warnings():
            exam, changes = _apply_fixes(self._exam)
        return exam.model, changes

    def _outcome(self, model: Model, changes: tuple[str, ...], path: Path | None) -> "Repair":
        assert self._exam is not None
        given = replace(self._exam.given, prompt=None, reply=None)  # which the old file made
        with gathering_warnings():
            return Repair(path, changes, self._diagnose(Exam(model, given)), model)


@dataclass(frozen=True)
class Repair:
    """What `Report.repair` and `Report.mend` give."""

    path: Path | None = field(repr=False)  # None if it was mended in memory alone
    changes: tuple[str, ...]
    report: Report  # on the copy
    model: Model = field(repr=False)  # the copy

    @property
    def needs(self) -> tuple[str, ...]:
        """The fix for each fault that is left in the copy."""
        return tuple(f"{f.code}: {f.fix}" for f in self.report.findings if f.severity != INFO)

    @property
    def title(self) -> str:
        return f"Wrote {self.path}" if self.path else "Mended a copy in memory, and wrote no file"

    def __fspath__(self) -> str:
        if self.path is None:
            raise InputError("This repair has no file. Use its model, or report.repair(path).")
        return str(self.path)

    def __str__(self) -> str:
        lines = [f"{self.title}, with {count(len(self.changes), 'change')}."]
        lines += [f"  {change}" for change in self.changes]
        faults = [finding for finding in self.report.findings if finding.severity != INFO]
        after = "The original is as it was. In the copy of " + self.report.summary
        return printable(
            "\n\n".join(["\n".join(lines), after, *map(str, faults), self.report.notes[-1]])
        )


def _apply_fixes(first: Exam) -> tuple[Exam, tuple[str, ...]]:
    """Apply the findings' metadata changes, one at a time, since each can end or uncover other faults."""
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
    """Describe each difference between the repaired header and the file's, as stored without overrides."""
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
