"""Does a prompt start with one BOS, if the model was trained on one?"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, named
from llmlab.doctor.remedies import by_repair
from llmlab.errors import TemplateError
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.templates.probe import PROBE
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.vocabulary import PREFIX

ADD_BOS = PREFIX + "add_bos_token"
HARM = "The model never saw that in training, and its answers get worse."
# Families that start every training text with BOS, and the spellings that their vocabularies use.
_ARCHITECTURES = re.compile("llama4?|mistral.*|gemma.*|deepseek.*|command-r|cohere2")
_SPELLINGS = ("<bos>", "<|begin_of_text|>", "<｜begin▁of▁sentence｜>", "<BOS_TOKEN>")
_HI = [{"role": "user", "content": "Hi"}]


def double_bos(exam: Exam) -> Iterator[Finding]:
    if "bos" not in exam.vocabulary.roles:
        return
    bos = exam.token(exam.vocabulary.roles["bos"])
    chat = exam.usual_start if exam.template else ()
    rendered = exam.plain(_HI, True) or ""
    again = exam.tokenizer.tokenize(rendered[:200])
    if (count := _leading(chat, bos)) > 1:
        changes = _with_one_fewer(exam, bos, count)
        fix = by_repair(exam, changes) if changes else "Have the template write bos_token once."
        written = _leading(exam.tokenizer.tokenize(rendered[:200], add_special=False), bos)
        message = f"Every chat starts with {count} of {named(bos)}. {HARM}"
        evidence = exam.at_line(
            _start("A chat", chat, bos), next((t.line for t in chat if t.line), None)
        )
        other = f"{written} BOS, by apply_chat_template"
        yield Finding("double-bos", ERROR, message, evidence, fix, f"{count} BOS", other, changes)
    elif exam.prompt and _leading(exam.prompt.tokens, bos) > 1:
        message = f"This prompt starts with {named(bos)} more than once. {HARM}"
        evidence = _start("The prompt", exam.prompt.tokens, bos)
        yield Finding(
            "double-bos", WARNING, message, evidence, f"Take the first {bos.text} out of its text."
        )
    elif _leading(again, bos) > 1:
        yield Finding(
            "double-bos",
            INFO,
            f"The template writes {named(bos)}, and so does the tokenizer. A chat gets one, but a "
            "program that renders the template and then tokenizes that text gets two.",
            _start("Rendered, then tokenized", again, bos),
            "Tokenize rendered text with add_special_tokens=False, or send messages and not text.",
            "1 BOS in a chat, 2 through /completion",
            "1 BOS by apply_chat_template, 2 by tokenizer(text)",
        )


def missing_bos(exam: Exam) -> Iterator[Finding]:
    if not _needs_bos(exam):
        return
    bos = exam.token(exam.vocabulary.roles["bos"])
    usual = exam.usual_start
    harm = f"This family was trained with {named(bos)} first, and its answers get much worse without it."
    if not _leading(usual, bos):
        who = (
            "Neither the template nor the tokenizer adds"
            if exam.template
            else "The tokenizer does not add"
        )
        evidence, changes = _start("A prompt", usual, bos), {ADD_BOS: True}
        fix = by_repair(exam, changes)
        yield Finding("missing-bos", ERROR, f"{who} BOS. {harm}", evidence, fix, changes=changes)
    elif exam.prompt and not _leading(exam.prompt.tokens, bos):
        evidence = _start("The prompt", exam.prompt.tokens, bos)
        yield Finding(
            "missing-bos",
            WARNING,
            f"This prompt has no BOS. {harm}",
            evidence,
            f"Put id {bos.id} first.",
        )


def _needs_bos(exam: Exam) -> bool:
    vocabulary, architecture = exam.vocabulary, exam.model.file.metadata.get("general.architecture")
    if "bos" not in vocabulary.roles or not _ARCHITECTURES.fullmatch(str(architecture)):
        return False
    # Many models with Llama's architecture need none. Their vocabularies are not Llama's or Mistral's.
    is_llamas = vocabulary.model == "llama" or vocabulary.pre == "tekken"
    return vocabulary.role_text("bos") in (*_SPELLINGS, *["<s>"] * is_llamas)


def _leading(tokens: Sequence[Token], bos: Token) -> int:
    """White space between two of them does not make it any better."""
    start = takewhile(lambda token: token.id == bos.id or not token.piece.strip(), tokens)
    return sum(token.id == bos.id for token in start)


def _start(what: str, tokens: Sequence[Token], bos: Token) -> Evidence:
    marked = frozenset(index for index, token in enumerate(tokens[:8]) if token.id == bos.id)
    return Evidence(f"{what} starts", tuple(tokens[:8]), marked)


def _with_one_fewer(exam: Exam, bos: Token, count: int) -> dict[str, Any]:
    """Try each way to lose a BOS, and take the first that changes nothing else in a prompt."""
    source = exam.source or ""
    writes = rf"\{{\{{-?\s*bos_token\s*-?\}}\}}|bos_token\s*[+~]|{re.escape(bos.text)}"
    edits = [source[: m.start()] + source[m.end() :] for m in re.finditer(writes, source)][:8]
    before = exam.served(PROBE).tokens
    ways: list[dict[str, Any]] = [{ADD_BOS: False}, *({TEMPLATE_KEY: edit} for edit in edits)]
    for changes in ways:
        try:
            after = exam.after(changes).served(PROBE).tokens
        except TemplateError:
            continue
        if 0 < _leading(after, bos) < count and _rest(after, bos) == _rest(before, bos):
            return changes
    return {}


def _rest(tokens: Sequence[Token], bos: Token) -> bytes:
    return re.sub(rb"\A(\s|%s)*" % re.escape(bos.piece), b"", b"".join(t.piece for t in tokens))
