"""The doctor's report, and the repaired copy that it can write."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from llmlab import gguf
from llmlab.doctor.checklist import OF_A_MODEL, checks_for, run_checks
from llmlab.doctor.checks import ollama
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.finding import ERROR, INFO, Finding, Severity, ranked
from llmlab.doctor.training.dataset import DataSet
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.files import PathLike, as_path, check_not_input, check_output, replacing
from llmlab.gguf.values import to_plain
from llmlab.model import Model
from llmlab.phrases import count, printable
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.records.run import Run
from llmlab.templates.environment import LLAMA_CPP, OLLAMA
from llmlab.templates.messages import Message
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
    def examples(self) -> DataSet | None:
        """The training examples that were checked: their lengths, and each row with its mask."""
        return self._exam.dataset if self._exam else None

    @property
    def has_errors(self) -> bool:
        """Whether some finding breaks output in the chosen engine, as the file stands."""
        return any(finding.severity == ERROR for finding in self.findings)

    @property
    def can_repair(self) -> bool:
        """Whether some finding has one right answer, which `repair` would write."""
        return any(finding.changes for finding in self.findings)

    @property
    def engine(self) -> str | None:
        """The engine that it is about. None if there was no model to examine."""
        return self._exam.given.engine if self._exam else None

    @property
    def messages(self) -> Sequence[Message]:
        """The user's own messages that were checked."""
        return (self._exam.given.messages if self._exam else None) or ()

    @property
    def is_for_ollama(self) -> bool:
        """Whether it is about the model as Ollama runs it. A repair is then a Modelfile."""
        return self.engine == OLLAMA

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
        are copied byte for byte, and the original is not touched. For Ollama it writes a Modelfile,
        unless `path` ends in .gguf.
        """
        if self._exam:
            check_not_input(as_path(path), self._exam.model.file.inputs)
        check_output(as_path(path), overwrite)
        is_modelfile = self.is_for_ollama and as_path(path).suffix.lower() != ".gguf"
        model, changes = self._mended(is_modelfile)
        loaded = self._exam.model.loaded_with if self._exam else {}
        if is_modelfile and (loaded.get("lora") or model.file.control_vectors):
            raise InputError(
                "The Modelfile would lose what was loaded beside the model. Name the adapter in a "
                "Modelfile's ADAPTER line, and repair that."
            )
        if is_modelfile:
            with replacing(as_path(path), overwrite) as file:
                file.write(_modelfile_text(model).encode())
            return self._outcome(model, changes, as_path(path).absolute())
        if model.adapters or model.file.control_vectors:
            raise InputError(
                "A GGUF does not hold adapters or control vectors. Repair the base by itself, without them."
            )
        if self.is_for_ollama:
            warn(
                "A GGUF does not hold Ollama's template, so the copy is judged for llama.cpp alone."
            )
        written = model.file.save(path, overwrite=overwrite, progress=progress).absolute()
        copy = Model(
            replace(gguf.read(written), projector=model.file.projector),
            model.kernels_name,
            model.memory_budget,
        )
        return self._outcome(copy, changes, written)

    def mend(self) -> "Repair":
        """Like `repair`, but only in memory. It reads no weights, and writes no file."""
        return self._outcome(*self._mended(self.is_for_ollama), path=None)

    def _mended(self, in_modelfile: bool) -> tuple[Model, tuple[str, ...]]:
        if self._exam is None and not self.runs:
            raise InputError("The file is too damaged to repair. Download or convert it again.")
        if self._exam is None:
            raise InputError("Repairing needs the model. Use llmlab.Run.load(path, model).")
        if not self._exam.has_model:
            raise InputError("Repairing needs a model. For a template, make each fix by hand.")
        with gathering_warnings():
            if in_modelfile:
                return _mended_modelfile(self._exam)
            engine = LLAMA_CPP if self.is_for_ollama else self._exam.given.engine
            exam, changes = _apply_fixes(
                Exam(self._exam.model, replace(self._exam.given, engine=engine))
            )
        return exam.model, changes

    def _outcome(self, model: Model, changes: tuple[str, ...], path: Path | None) -> "Repair":
        assert self._exam is not None
        given = replace(self._exam.given, prompt=None, reply=None)  # which the old file made
        is_spent = given.examples is not None and not given.examples.can_repeat
        given = replace(given, examples=None) if is_spent else given
        given = (
            replace(given, engine=LLAMA_CPP)
            if self.is_for_ollama and not model.modelfile
            else given
        )
        with gathering_warnings():
            exam = Exam(model, given)
            exam.gaps += ["the training examples, which could be read only once"] * is_spent
            return Repair(path, changes, self._diagnose(exam), model)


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
    if not changes:
        _refuse_to_guess(left)
    return exam, changes


def _mended_modelfile(first: Exam) -> tuple[Model, tuple[str, ...]]:
    model, changes = ollama.changed(first.model, {}), dict[str, Any]()
    for _ in range(MOST_ROUNDS):
        exam = Exam(model, replace(first.given, prompt=None, reply=None, examples=None))
        left = ranked(
            f for f in run_checks(exam, checks_for(exam)) if f.code not in exam.given.ignore
        )
        cures = (f.changes for f in left if ollama.is_for_a_modelfile(f.changes))
        if not (cure := next((c for c in cures if c != {n: changes.get(n) for n in c}), None)):
            break
        model, changes = ollama.changed(model, cure), changes | dict(cure)
    if not changes:
        _refuse_to_guess(left)
    said = (
        "the GGUF's own, written in Go" if n == ollama.TEMPLATE else repr(v)
        for n, v in changes.items()
    )
    return model, tuple(f"{name}: {what}" for name, what in zip(changes, said, strict=True))


def _modelfile_text(model: Model) -> str:
    assert model.modelfile is not None
    if model.modelfile.base == model.file.location and not model.file.is_remote:
        return str(replace(model.modelfile, base=str(Path(model.file.location).absolute())))
    if model.file.is_remote:
        raise InputError(
            "A Modelfile needs the model on this machine. Download it, and name that file."
        )
    return str(model.modelfile)


def _refuse_to_guess(left: Sequence[Finding]) -> None:
    if faults := [finding for finding in left if finding.severity == ERROR]:
        needs = " ".join(f"For {fault.code}: {fault.fix}" for fault in faults)
        raise InputError(f"Nothing was written, since a repair would have to guess. {needs}")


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
