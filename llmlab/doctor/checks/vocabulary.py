"""Is text cut into the tokens that the model was trained on?"""

import re
from collections.abc import Iterator
from dataclasses import astuple

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, WARNING, Finding, named
from llmlab.prompts.markers import markers_in
from llmlab.templates.probe import PROBE, belongs_within_a_reply, is_in_capitals, is_unmistakable
from llmlab.tokenizer.token import Token, TokenType
from llmlab.tokenizer.vocabulary import PREFIX, per_token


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


def _split(exam: Exam, text: str) -> list[Token]:
    """An ordinary token may be spelled like a marker, as <br> is, and then merging makes it."""
    suspects = {t.id: t for t in markers_in(text, exam.tokenizer) if not t.special}
    return [t for t in suspects.values() if t.id not in exam.tokenizer.encode(t.text, False)]
