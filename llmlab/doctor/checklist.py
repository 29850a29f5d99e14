"""Every check, in the order in which its findings are reported."""

from collections.abc import Callable, Iterable, Iterator

from llmlab.doctor.checks import (
    bos,
    caching,
    content,
    file,
    messages,
    request,
    runs,
    stop_tokens,
    structure,
    template,
    vocabulary,
)
from llmlab.doctor.checks.training import training_mismatch
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import Finding
from llmlab.errors import TemplateError, UnsupportedError

CODES = """clock-in-template closer-ignored closer-not-stop content-dropped content-mangled
context-overflow control-token-in-content double-bos engines-differ file-damaged
generation-prompt history-rewritten marker-split missing-bos near-tie pad-is-eos
pretokenizer-missing prompt-ends-mid-token repetition-loop role-overrun setting-ignored
stop-is-text stop-string-hidden stop-string-near-miss stop-suppressed stop-unlikely
stopped-early template-error template-mismatch template-missing training-mismatch""".split()  # noqa: SIM905

# Within one severity, findings keep this order: causes before their symptoms.
OF_ANY_PROMPT = (
    stop_tokens.stop_is_text,
    vocabulary.pretokenizer_missing,
    bos.double_bos,
    bos.missing_bos,
)
OF_A_MODEL = (
    file.file_damaged,
    template.template_missing,
    template.template_error,
    template.template_mismatch,
    stop_tokens.closer_not_stop,
    stop_tokens.no_closer,
    vocabulary.marker_split,
    template.generation_prompt,
    content.content_dropped,
    content.content_mangled,
    structure.structure,
    *OF_ANY_PROMPT,
    request.empty_last_reply,
    request.setting_ignored,
    request.stop_tokens_banned,
    request.engines_differ,
    messages.context_overflow,
    training_mismatch,
    stop_tokens.pad_is_eos,
    caching.history_rewritten,
    caching.clock_in_template,
)
_NEED_A_VOCABULARY = (
    file.file_damaged,
    template.template_missing,
    template.template_mismatch,
    stop_tokens.closer_not_stop,
    stop_tokens.pad_is_eos,
    vocabulary.marker_split,
    messages.context_overflow,
    training_mismatch,
    *OF_ANY_PROMPT,
)
OF_A_TEMPLATE = tuple(check for check in OF_A_MODEL if check not in _NEED_A_VOCABULARY)
OF_A_RUN = (
    runs.stopped_early,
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
            exam.gaps.append(f"some of the rules ({str(error).rstrip('.')})")
    return findings
