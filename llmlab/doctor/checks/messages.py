"""Will the user's own prompt reach the model as it was meant?"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import WARNING, Evidence, Finding, named
from llmlab.doctor.wording import setting
from llmlab.errors import FileError, TemplateError
from llmlab.phrases import count
from llmlab.prompts.prompt import Prompt, drop_oldest_turns
from llmlab.tokenizer.token import Token


def control_token_in_content(prompt: Prompt) -> Iterator[Finding]:
    if not (spellings := [each for each in prompt.spellings if each.can_forge]):
        return
    first = spellings[0].token
    places = some_of(list(dict.fromkeys(str(s.token.path) for s in spellings)), 4)
    start, end = first.start or 0, first.end or 0
    yield Finding(
        "control-token-in-content",
        WARNING,
        f"The text of {places} spells a control token, such as {named(first)}. Read as the real "
        "one, it lets that text end its own turn and speak as somebody else.",
        Evidence(f"{first.path} has", text=prompt.text[max(start - 20, 0) : end + 20]),
        f"Remove or escape {first.text} before sending it. llmlab's own chat keeps it as text.",
        "reads it as the token",
        "reads it as the token",
    )


def context_overflow(exam: Exam) -> Iterator[Finding]:
    n_ctx, prompt = exam.given.n_ctx, exam.prompt
    with suppress(FileError):  # a bare vocabulary may not say
        n_ctx = min(n_ctx or exam.model.trained_length, exam.model.trained_length)
    if not prompt or not n_ctx or len(prompt.tokens) < n_ctx:
        return
    over = prompt.tokens[: len(prompt.tokens) - n_ctx + 1]
    yield Finding(
        "context-overflow",
        WARNING,
        f"The prompt has {len(prompt.tokens):,} tokens, and the context holds {n_ctx:,}. An engine "
        f"that cuts from the front would lose {count(len(over), 'token')}{parts_of(over)}.",
        Evidence("The first tokens to go", over[:24]),
        f"Raise {setting('n_ctx')}, or shorten the prompt.{_turns_to_drop(exam, prompt, n_ctx)}",
        "refuses the request",
        "runs it, and fails or degrades past the trained length",
    )


def parts_of(tokens: Sequence[Token]) -> str:
    """The messages that these tokens belong to, to end a sentence with."""
    paths = list(dict.fromkeys(token.path.partition(".")[0] for token in tokens if token.path))
    return f", from {some_of(paths, 8)}" if paths else ""


def _turns_to_drop(exam: Exam, prompt: Prompt, n_ctx: int) -> str:
    with suppress(TemplateError):
        if prompt.chat:
            kept, turns = drop_oldest_turns(prompt.chat.messages, exam.served, n_ctx - 1)
            if turns and len(exam.served(kept).tokens) < n_ctx:
                return f" It fits without its first {count(turns, 'turn')}, and keeps any system message."
    return ""
