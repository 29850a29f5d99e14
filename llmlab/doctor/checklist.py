"""Every check, in the order in which its findings are reported."""

from collections.abc import Callable, Iterable, Iterator

from llmlab.doctor.checks import (
    bos,
    caching,
    content,
    messages,
    runs,
    stop_tokens,
    template,
    vocabulary,
)
from llmlab.doctor.checks.training import training_mismatch
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import Finding, Severity
from llmlab.errors import TemplateError, UnsupportedError

UNCHECKED = "Some checks could not be made."

# Within one severity, findings keep this order: causes before their symptoms.
OF_ANY_PROMPT = (
    stop_tokens.stop_is_text,
    vocabulary.pretokenizer_missing,
    bos.double_bos,
    bos.missing_bos,
)
OF_A_MODEL = (
    template.template_missing,
    template.template_error,
    template.template_mismatch,
    stop_tokens.closer_not_stop,
    vocabulary.marker_split,
    template.generation_prompt,
    content.content_dropped,
    content.content_mangled,
    *OF_ANY_PROMPT,
    messages.context_overflow,
    training_mismatch,
    stop_tokens.pad_is_eos,
    caching.history_rewritten,
    caching.clock_in_template,
)
OF_A_RUN = (
    runs.closer_ignored,
    runs.stop_suppressed,
    runs.role_overrun,
    runs.repetition_loop,
    runs.context_filled,
    runs.stop_unlikely,
    runs.near_tie,
)


def run_checks(exam: Exam, checks: Iterable[Callable[[Exam], Iterator[Finding]]]) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check(exam)
        except (UnsupportedError, TemplateError) as error:
            if (note := f"{UNCHECKED} {error}") not in exam.notes:
                exam.notes.append(note)
    return findings


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))
