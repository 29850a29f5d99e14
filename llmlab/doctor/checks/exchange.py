"""The stop strings and the prompt that the user sends, and the reply that came back."""

from collections.abc import Iterator

from llmlab.doctor.answer import answer_in
from llmlab.doctor.checks.replies import reply_findings, stopped_early
from llmlab.doctor.checks.request import control_token_in_content, prompt_ends_mid_token
from llmlab.doctor.checks.stopping import stop_string_hidden, stop_string_near_miss
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import (
    ERROR,
    Evidence,
    Finding,
    setting,
)
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run
from llmlab.templates.environment import OLLAMA
from llmlab.templates.probe import PROBE


def of_the_request(exam: Exam, run: Run | None = None) -> Iterator[Finding]:
    words, prompt, tokenizer = exam.given.stop, exam.prompt, exam.tokenizer
    controls = [token for word in words for token in tokenizer.control_tokens_in(word)]
    printed = prompt.reply_format.markers if prompt else ""  # for the parser, in a chat
    controls = [token for token in controls if token.text not in printed]
    if exam.given.engine == OLLAMA:
        controls = []  # it matches stop strings against control tokens too
    if exam.has_model:
        stop_ids = run.request.rules.ids if run else tokenizer.stop_ids
        yield from stop_string_hidden(words, controls, stop_ids, exam.model)
    elif words:
        exam.gaps.append("whether your stop strings hold control tokens")
    texts = {"the reply": run and run.text, "the prompt": prompt and prompt.text}
    texts["the template"] = None if prompt and not prompt.chat else exam.plain(PROBE, True)
    plain = [word for word in words if not tokenizer.special_tokens_in(word.strip())]
    yield from stop_string_near_miss(plain, {where: text for where, text in texts.items() if text})
    if prompt:
        yield from control_token_in_content(prompt)
    if prompt and exam.has_model:
        yield from prompt_ends_mid_token(prompt, tokenizer)


def of_the_reply(exam: Exam) -> Iterator[Finding]:
    if not (got := exam.given.reply):
        return
    exam.gaps += got.unread
    prompt = exam.prompt or (exam.template and exam.served([{"role": "user", "content": "Hi"}]))
    if not prompt or not prompt.chat:
        exam.gaps.append(
            "the reply's thought and calls in the template's format, since none rendered it"
        )
    answer = answer_in(got, prompt or Prompt("", ()), exam.fields, knows_tools=bool(exam.prompt))
    exam.facts.append(answer.story)
    if got.reason == "refused":
        message = "llama-server could not parse the reply from here on, and answered with an error."
        fix = f"To force the template's format, use {setting('tool_choice', 'required')}."
        evidence = Evidence.near("It has", got.text, 0)
        yield Finding("tool-call-malformed", ERROR, message, evidence, fix)
        return
    yield from reply_findings(answer, exam.gaps)
    yield from stopped_early(answer, exam.given.stop)
