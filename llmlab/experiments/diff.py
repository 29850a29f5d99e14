"""`llmlab.diff`: compares two prompts, two templates or two models."""

import re
from collections.abc import Iterable
from typing import Any, overload

from llmlab.checks import check_count, check_text, check_type, one_or_many
from llmlab.errors import InputError
from llmlab.prompts.diff import Diff, Differences, diff_prompts, differences
from llmlab.prompts.header import Header, as_prompt
from llmlab.prompts.prompt import Prompt, PromptLike
from llmlab.templates.template import FORMATS, Template
from llmlab.tokenizer.token import NO_ID, Token, TokenType

_FILE = re.compile(r"\S+\.(jinja2?|j2|json|gguf)")
_WORD = re.compile(r"<[^<>\s]{1,60}>|\w+|.", re.DOTALL)


@overload
def diff(left: PromptLike, right: PromptLike, model: Header | None = None) -> Diff: ...
@overload
def diff(
    left: Header | Template, right: Header | Template, *, ignore: str | Iterable[str] = ()
) -> Differences: ...
def diff(
    left: Any, right: Any, model: Header | None = None, *, ignore: str | Iterable[str] = ()
) -> Diff | Differences:
    """Where two prompts differ, or two templates, or two models.

    A prompt may be text or ids, which are read with `model`, or else with the other side's.
    Templates and models are compared over a built-in set of conversations. `ignore` leaves out
    conversations, by name, and metadata keys, by their start.
    """
    check_type("model", model, Header | None, "what llmlab.load gives")
    ignored = one_or_many(ignore)
    for name in ignored:
        check_text("ignore", name)
    is_whole = [isinstance(side, Header | Template) for side in (left, right)]
    if model and isinstance(left, Header) and isinstance(right, Header):
        raise InputError("Two models have their own vocabularies. Leave out model=.")
    if all(is_whole):
        left = model.with_template(left) if model and isinstance(left, Template) else left
        return differences(left, right, ignored)
    if any(is_whole):
        raise InputError("Compare a model or a Template with another, and a prompt with a prompt.")
    if all(isinstance(s, str) and (s in FORMATS or _FILE.fullmatch(s)) for s in (left, right)):
        raise InputError(
            "These look like names, and text is compared as a prompt. Give llmlab.load(path), or "
            "model.with_template(name).template."
        )
    if ignored:
        raise InputError("ignore is for two templates or two models, and not for prompts.")
    model = model or next(
        (s.model for s in (left, right) if isinstance(s, Prompt) and s.model), None
    )
    if not model and len({(isinstance(s, str), isinstance(s, Prompt)) for s in (left, right)}) > 1:
        raise InputError("These two can be lined up only by a vocabulary. Give model= as well.")
    return diff_prompts(_as_prompt("left", left, model), _as_prompt("right", right, model))


def _as_prompt(name: str, given: Any, model: Header | None) -> Prompt:
    if isinstance(given, Prompt):
        return given
    check_type(name, given, Iterable, "a prompt, text, ids, a Template or a model")
    if isinstance(given, str):
        check_text(name, given)
        return _copied(given, model) if model else _in_words(given)
    if model:
        return as_prompt(model, given)
    for id in (ids := list(given)):
        check_count(f"An id of {name}", id)
    tokens = tuple(Token(int(id), b"%d" % id, TokenType.NORMAL) for id in ids)
    return Prompt(
        " ".join(map(str, ids)), tokens, notes=("With no model, only the ids are known.",)
    )


def _copied(text: str, model: Header) -> Prompt:
    """Tokenize a prompt copied from a runtime's log. BOS is added only if the text does not have it."""
    vocabulary = model.tokenizer.vocabulary
    has_bos = vocabulary.add_bos and text.startswith(vocabulary.role_text("bos"))
    tokens = tuple(model.tokenizer.tokenize(text, add_special=not has_bos))
    notes = ("The text starts with BOS, so no second one was added.",) * has_bos
    return Prompt(text, tokens, model=model, notes=notes)


def _in_words(text: str) -> Prompt:
    tokens = (
        Token(NO_ID, m[0].encode(), TokenType.NORMAL, *m.span()) for m in _WORD.finditer(text)
    )
    return Prompt(text, tuple(tokens), notes=("With no model, these are words, and not tokens.",))
