"""What a report did not check. Every report ends with it, so that none is taken for an all-clear."""

from collections.abc import Iterator, Sequence

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.wording import is_python
from llmlab.prompts.llama_cpp import doubts
from llmlab.records.run import Run
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.llama_cpp_jinja import VERSION

# Fields of a request that do not change its prompt, and do change its reply.
_CONSTRAINING = ("response_format", "json_schema", "grammar", "tool_choice")
_OF_THE_REPLY = {*SETTINGS, "max_tokens", "max_completion_tokens", "n_predict"}


def gaps(exam: Exam | None, runs: Sequence[Run]) -> Iterator[str]:
    """What it was given, or usually checks, and could not."""
    if exam is None:
        yield "the model's file, since the run has no model with it"
    elif not exam.has_model:
        yield "stop tokens, BOS, and whether the markers are tokens, since those need a model"
    if exam:
        yield from exam.model.file.unread
        yield from exam.gaps
        yield from (
            f"the request's {name}"
            for name in _CONSTRAINING
            if (exam.given.request or {}).get(name) not in (None, "auto")
        )
    for run in (run for run in runs if run.url):
        yield "what the samplers did, since a server does not report it"
        if not any(step.alternatives for step in run.steps):
            yield "control tokens in the reply, since the server gave no probabilities"
        if run.request.is_prompt_assumed:
            yield "the server's own prompt, which it does not show: the header's was examined"


def limits(exam: Exam | None, runs: Sequence[Run], given: Given, generate: bool) -> Iterator[str]:
    """What it was not asked to check, or never does."""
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
    if given.ignore:
        yield f"{some_of(sorted(given.ignore), 40)}, as you asked"
    yield f"any engine but llama.cpp ({VERSION}) and transformers"
