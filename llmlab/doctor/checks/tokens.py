"""Is a prompt cut into the tokens that the model was trained on, with one BOS if it needs one?"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import takewhile
from typing import Any

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, named
from llmlab.doctor.remedies import by_repair
from llmlab.errors import TemplateError
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.prompts.markers import markers_in
from llmlab.templates.probe import PROBE, belongs_within_a_reply, is_in_capitals, is_unmistakable
from llmlab.tokenizer.token import Token, TokenType
from llmlab.tokenizer.vocabulary import PREFIX, per_token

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
    """How many BOS tokens the prompt starts with, ignoring white space between them."""
    start = takewhile(lambda token: token.id == bos.id or not token.piece.strip(), tokens)
    return sum(token.id == bos.id for token in start)


def _start(what: str, tokens: Sequence[Token], bos: Token) -> Evidence:
    marked = frozenset(index for index, token in enumerate(tokens[:8]) if token.id == bos.id)
    return Evidence(f"{what} starts", tuple(tokens[:8]), marked)


def _with_one_fewer(exam: Exam, bos: Token, count: int) -> dict[str, Any]:
    """The metadata changes that remove a BOS and alter nothing else in a prompt, if there are any."""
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


def marker_split(exam: Exam) -> Iterator[Finding]:
    if not exam.template:
        return
    frame = "".join(astuple(exam.turns)) if exam.turns else ""
    in_a_chat = {token.id: token for token in _split(exam, frame)}
    # Elsewhere, such as in the parts for tools, a tag like <b> may be meant as text.
    source = re.sub(r"\{#.*?(#\}|\Z)", "", exam.source or "", flags=re.DOTALL)
    tests = (
        is_unmistakable,
        is_in_capitals,
        lambda text: text[0] == "<" and belongs_within_a_reply(text),
    )
    others = [token for token in _split(exam, source) if any(test(token.text) for test in tests)]
    opening = exam.plain(PROBE, True) or ""
    in_a_chat |= {token.id: token for token in others if token.text in opening}
    if not (split := list((in_a_chat | {token.id: token for token in others}).values())):
        return
    types = per_token(exam.model.file.metadata, "token_type", len(exam.tokenizer), 1)
    for token in split:  # a marker within a reply must print, or no client could find it
        is_printed = belongs_within_a_reply(token.text) and "|" not in token.text
        types[token.id] = int(TokenType.USER_DEFINED if is_printed else TokenType.CONTROL)
    first = split[0]
    yield Finding(
        "marker-split",
        ERROR if in_a_chat else WARNING,
        f"The template writes {some_of([named(token) for token in split], 6)}. The vocabulary has "
        f"{'it' if len(split) == 1 else 'them'} with the type {first.type.name}, so a prompt gets "
        "pieces of text that the model never saw there.",
        exam.evidence(f"{first.text} is read as", first.text, writes=first.text),
        f"Make each a special token: {exam.repair_command()}",
        "splits it",
        "splits it" if exam.model.file.made_from else "keeps it whole, if it is an added token",
        {PREFIX + "token_type": types},
    )


def _split(exam: Exam, text: str) -> list[Token]:
    """The markers in `text` that the tokenizer splits. An ordinary token like <br> may merge whole."""
    suspects = {t.id: t for t in markers_in(text, exam.tokenizer) if not t.special}
    return [t for t in suspects.values() if t.id not in exam.tokenizer.encode(t.text, False)]


def pretokenizer_missing(exam: Exam) -> Iterator[Finding]:
    vocabulary, key = exam.vocabulary, PREFIX + "pre"
    if vocabulary.model != "gpt2" or vocabulary.pre not in ("", "default"):
        return
    hint = "llama-bpe" if "<|begin_of_text|>" in vocabulary.ids else "NAME"
    sample = "It's 12345 o'clock."
    yield Finding(
        "pretokenizer-missing",
        ERROR,
        "The file does not say how text is cut into words before merging. llama.cpp falls back on a "
        "pattern that few models use, so numbers, white space and punctuation get the wrong ids.",
        exam.evidence(f"{key} is {vocabulary.pre or 'missing'}, and a text is cut as", sample),
        "Convert the model again, or name its pre-tokenizer: "
        + exam.repair_command(f"--override-kv {key}=str:{hint}"),
        "gives wrong ids",
        "uses its own tokenizer.json",
    )
