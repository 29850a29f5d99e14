"""Every check, in the order in which its findings are reported, and what a report did not check."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from llmlab.checks import some_of
from llmlab.doctor.checks import (
    content,
    file,
    ollama,
    request,
    runs,
    stopping,
    structure,
    template,
    tokens,
)
from llmlab.doctor.checks.images import image_misplaced
from llmlab.doctor.checks.schemas import schema_unsupported
from llmlab.doctor.checks.tuning import adapter_mismatch
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.finding import Finding, is_python
from llmlab.doctor.training.dataset import training_findings
from llmlab.errors import TemplateError, UnsupportedError
from llmlab.prompts.images import image_parts
from llmlab.prompts.llama_cpp import doubts
from llmlab.prompts.ollama import VERSION as OLLAMA_VERSION
from llmlab.records.run import Run
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import LLAMA_CPP, OLLAMA
from llmlab.templates.llama_cpp_jinja import VERSION

CODES = """clock-in-template closer-ignored closer-not-stop content-dropped content-mangled
context-overflow control-token-in-content double-bos engines-differ file-damaged
generation-prompt history-rewritten marker-in-content marker-leaked marker-split missing-bos
near-tie pad-is-eos pretokenizer-missing prompt-ends-mid-token repetition-loop role-overrun
cache-missed image-misplaced prompt-truncated reasoning-dropped
adapter-mismatch example-invalid example-truncated mask-mismatch untrained-token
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
    adapter_mismatch,
    file.file_damaged,
    template.template_missing,
    template.template_error,
    image_misplaced,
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
    request.reasoning_dropped,
    request.setting_ignored,
    request.tool_choice_ignored,
    schema_unsupported,
    request.stop_tokens_banned,
    request.stop_list_replaced,
    request.engines_differ,
    request.context_overflow,
    training_findings,
    stopping.pad_is_eos,
    content.history_rewritten,
    content.clock_in_template,
)
_NEED_A_VOCABULARY = (
    image_misplaced,
    file.file_damaged,
    template.template_missing,
    template.template_mismatch,
    stopping.closer_not_stop,
    stopping.pad_is_eos,
    tokens.marker_split,
    request.context_overflow,
    training_findings,
    *OF_ANY_PROMPT,
)
OF_A_TEMPLATE = tuple(check for check in OF_A_MODEL if check not in _NEED_A_VOCABULARY)
_OF_A_GO_TEMPLATE = (
    ollama.template_error,
    ollama.in_a_modelfile(content.content_dropped),
    request.reasoning_dropped,
    request.setting_ignored,
    schema_unsupported,
    content.clock_in_template,
)
_OF_OLLAMA = (
    adapter_mismatch,
    file.file_damaged,
    ollama.template_missing,
    ollama.prompt_truncated,
    ollama.in_a_modelfile(template.template_mismatch),
    ollama.closer_not_stop,
    ollama.of_the_gguf(stopping.stop_is_text),
    tokens.pretokenizer_missing,
    ollama.in_a_modelfile(tokens.double_bos),
    *_OF_A_GO_TEMPLATE,
    ollama.engines_differ,
    training_findings,
)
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


def checks_for(exam: Exam) -> Sequence[Callable[[Exam], Iterator[Finding]]]:
    if exam.given.engine == OLLAMA:
        return _OF_OLLAMA if exam.has_model else _OF_A_GO_TEMPLATE
    return OF_A_MODEL if exam.has_model else OF_A_TEMPLATE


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
    if exam and not exam.has_model and any(image_parts(exam.given.messages or ())):
        yield "your messages, since their images need a model and its projector"
    if exam and exam.given.engine == OLLAMA and not exam.model.chosen_template:
        yield from (doubt.rstrip(".") for doubt in exam.model.as_created[1:] if doubt)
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
    is_ollama = exam and exam.given.engine == OLLAMA
    if (
        exam
        and not is_ollama
        and (others := sorted(n for n, s in exam.model.templates.items() if s != exam.source))
    ):
        yield f"the file's other templates ({some_of(others)})"
    if acting := [name for name in given.request or () if name in _OF_THE_REPLY]:
        yield f"what the request's {some_of(acting)} will do to a reply"
    if given.messages and given.engine == LLAMA_CPP:
        yield from doubts(given.messages)
    if given.reply and given.reply.message is None:
        yield "the engine's own parser, which may be stricter or looser than the template's format"
    if given.examples is not None:
        yield "what your trainer itself makes of the rows that have no input_ids and labels"
    if given.ignore:
        yield f"{some_of(sorted(given.ignore), 40)}, as you asked"
    if is_ollama:
        yield "how Ollama's own parser reads thoughts and tool calls"
        yield f"any engine but Ollama {OLLAMA_VERSION}"
    else:
        yield f"any engine but llama.cpp ({VERSION}) and transformers"
