"""Every check, in the order in which its findings are reported, and what a report did not check."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from llmlab.checks import some_of
from llmlab.doctor.checks import content, file, request, runs, stopping, structure, template, tokens
from llmlab.doctor.checks.schemas import schema_unsupported
from llmlab.doctor.checks.training import training_mismatch
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.finding import Finding, is_python
from llmlab.errors import TemplateError, UnsupportedError
from llmlab.prompts.llama_cpp import doubts
from llmlab.records.run import Run
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.llama_cpp_jinja import VERSION

CODES = """clock-in-template closer-ignored closer-not-stop content-dropped content-mangled
context-overflow control-token-in-content double-bos engines-differ file-damaged
generation-prompt history-rewritten marker-in-content marker-leaked marker-split missing-bos
near-tie pad-is-eos pretokenizer-missing prompt-ends-mid-token repetition-loop role-overrun
schema-unsupported setting-ignored stop-is-text stop-list-replaced stop-string-hidden
stop-string-near-miss stop-suppressed stop-unlikely stopped-early template-error
template-mismatch template-missing thought-leaked thought-unclosed tool-call-as-text
tool-call-invalid tool-call-malformed training-mismatch""".split()  # noqa: SIM905

# Within one severity, findings keep this order: causes before their symptoms.
OF_ANY_PROMPT = (
    stopping.stop_is_text,
    tokens.pretokenizer_missing,
    tokens.double_bos,
    tokens.missing_bos,
)
OF_A_MODEL = (
    file.file_damaged,
    template.template_missing,
    template.template_error,
    template.template_mismatch,
    stopping.closer_not_stop,
    stopping.no_closer,
    tokens.marker_split,
    template.generation_prompt,
    request.marker_in_content,
    content.content_dropped,
    content.content_mangled,
    structure.structure,
    *OF_ANY_PROMPT,
    request.empty_last_reply,
    request.setting_ignored,
    request.tool_choice_ignored,
    schema_unsupported,
    request.stop_tokens_banned,
    request.stop_list_replaced,
    request.engines_differ,
    request.context_overflow,
    training_mismatch,
    stopping.pad_is_eos,
    content.history_rewritten,
    content.clock_in_template,
)
_NEED_A_VOCABULARY = (
    file.file_damaged,
    template.template_missing,
    template.template_mismatch,
    stopping.closer_not_stop,
    stopping.pad_is_eos,
    tokens.marker_split,
    request.context_overflow,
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

# Fields of a request that do not change its prompt, and do change its reply.
_OF_THE_REPLY = {
    *SETTINGS,
    "max_tokens",
    "max_completion_tokens",
    "n_predict",
    "parallel_tool_calls",
}
_OF_THE_REPLY |= {"reasoning_format", "reasoning_budget_tokens", "thinking_budget_tokens"}


def run_checks(exam: Exam, checks: Iterable[Callable[[Exam], Iterator[Finding]]]) -> list[Finding]:
    findings: list[Finding] = []
    for check in checks:
        try:
            findings += check(exam)
        except (UnsupportedError, TemplateError) as error:
            exam.gaps.append(f"some of the rules ({str(error).rstrip('.')})")
    return findings


def gaps(exam: Exam | None, runs: Sequence[Run]) -> Iterator[str]:
    """What should have been checked and could not be. Any of these makes a report partial."""
    if exam is None:
        yield "the model's file, since the run has no model with it"
    elif not exam.has_model:
        yield "stop tokens, BOS, and whether the markers are tokens, since those need a model"
    if exam:
        yield from exam.model.file.unread
        yield from exam.gaps
    for run in (run for run in runs if run.url):
        yield "what the samplers did, since a server does not report it"
        if not any(step.alternatives for step in run.steps):
            yield "control tokens in the reply, since the server gave no probabilities"
        if run.request.is_prompt_assumed:
            yield "the server's own prompt, which it does not show: the header's was examined"


def limits(exam: Exam | None, runs: Sequence[Run], given: Given, generate: bool) -> Iterator[str]:
    """What is outside the report's scope: checks that were not asked for, or are never made."""
    if exam and exam.has_model and not generate:
        how = "generate=True" if is_python() else "--run"
        yield f"the weights{'' if runs else ' and what they write'} ({how} reads them)"
    if exam and not (exam.given.messages or exam.given.prompt):
        yield "your own requests"
    if exam and (others := sorted(n for n, s in exam.model.templates.items() if s != exam.source)):
        yield f"the file's other templates ({some_of(others)})"
    if acting := [name for name in given.request or () if name in _OF_THE_REPLY]:
        yield f"what the request's {some_of(acting)} will do to a reply"
    if given.messages and given.engine == LLAMA_CPP:
        yield from doubts(given.messages)
    if given.reply and given.reply.message is None:
        yield "the engine's own parser, which may be stricter or looser than the template's format"
    if given.ignore:
        yield f"{some_of(sorted(given.ignore), 40)}, as you asked"
    yield f"any engine but llama.cpp ({VERSION}) and transformers"
