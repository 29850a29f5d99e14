"""Generating a few short replies, and finding what went wrong in a run."""

from collections.abc import Iterator
from dataclasses import replace

from llmlab.context import Context
from llmlab.doctor.answer import answer_of
from llmlab.doctor.checklist import (
    OF_A_RUN,
)
from llmlab.doctor.checks.replies import reply_findings
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import (
    Finding,
)
from llmlab.records.run import Run
from llmlab.templates.environment import OLLAMA

QUESTIONS = (
    "What is the capital of France? Answer in one word.",
    "Say hello.",
    "Is ice cold? Say yes or no.",
)
TRIAL_TOKENS = 128


def trial_runs(exam: Exam) -> list[Run]:
    """Generate a few greedy replies. As in llama.cpp, the template adds no stop rules."""
    prompts = [exam.prompt] if exam.prompt else []
    if exam.template and (not exam.prompt or exam.prompt.chat):
        prompts += [exam.served([{"role": "user", "content": text}]) for text in QUESTIONS]
    if not prompts:
        exam.gaps.append("replies, since there is no template that works, and no prompt")
        return []
    n_ctx = max(len(prompt.tokens) for prompt in prompts) + TRIAL_TOKENS + 1
    if is_ollama := exam.given.engine == OLLAMA:  # then the prompts' stop rules are its stop list
        chats = (replace(each.chat, engine=OLLAMA) for each in prompts if each.chat)
        prompts = [
            *(each for each in prompts if not each.chat),
            *map(exam.model.prompt_of_chat, chats),
        ]
    context = Context(exam.model, min(n_ctx, exam.given.n_ctx or n_ctx), slots=len(prompts))
    fitting = [prompt for prompt in prompts if len(prompt.tokens) < context.n_ctx]
    settings = {"stop": exam.given.stop, "template_stops": is_ollama, "temperature": 0, "seed": 0}
    return context.complete_many(fitting, max_tokens=TRIAL_TOKENS, **settings)


def symptoms(run: Run, gaps: list[str]) -> list[Finding]:
    """The faults that a run itself shows, in its steps and in its message."""
    is_chat = run.prompt.chat or run.is_parsed_by_server
    of_reply = list(reply_findings(answer_of(run), gaps)) if is_chat else []
    # No stop token is due within a thought or a call, and those findings name the rule that cut it.
    is_explained = {"thought-unclosed", "tool-call-malformed"} & {f.code for f in of_reply}
    moot = ("stop-unlikely", "stopped-early") if is_explained else ()
    return [*of_reply, *(f for check in OF_A_RUN for f in check(run) if f.code not in moot)]


def of_the_trials(exam: Exam, trials: list[Run], known: list[Finding]) -> Iterator[Finding]:
    """Each kind of symptom once, unless it is already known."""
    seen = {finding.code for finding in known}
    if any(run.stop.kind == "eos" for run in trials):
        seen.add("stop-unlikely")  # it can stop, so in the others it was only being long-winded
    for finding in (finding for run in trials for finding in symptoms(run, exam.gaps)):
        if finding.code == "thought-unclosed" and "limit" in finding.message:
            exam.gaps.append(f"how replies end, since a thought outlasted {TRIAL_TOKENS} tokens")
        elif finding.code not in seen:
            seen.add(finding.code)
            yield finding
