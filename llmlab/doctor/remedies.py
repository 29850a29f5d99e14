"""Fixes: the metadata changes that mend a fault, where there is one right answer, and their wording."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import is_python
from llmlab.model import Model
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.templates.probe import PROBE, turn_markers
from llmlab.templates.template import FORMATS, named
from llmlab.tokenizer.token import SPECIAL
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.tokenizer.vocabulary import PREFIX, recognise

_OF_A_TURN = re.compile(
    r"im_start|header_|turn\b|role|user|assistant|INST\]|\|start\|", re.IGNORECASE
)


def role_key(role: str) -> str:
    return f"{PREFIX}{'padding' if role == 'pad' else role}_token_id"


def stopping_on(exam: Exam, id: int) -> dict[str, Any]:
    """The changes that make `id` the EOS, EOT or EOM token without losing any other stop token."""
    vocabulary, roles = exam.vocabulary, ["eos", "eot", "eom"]
    if vocabulary.add_eos or (exam.template and "eos_token" in exam.template.variables):
        roles.remove("eos")  # another EOS would change the prompt too
    for role in roles:
        stop_ids, _ = recognise(vocabulary.ids, {**vocabulary.roles, role: id})
        if stop_ids >= vocabulary.stop_ids | {id}:
            return {role_key(role): id}
    return {}


def another_template(exam: Exam, otherwise: str) -> tuple[dict[str, Any], str]:
    """The changes and the fix that replace a bad template. `otherwise` is the fix by hand."""
    if not exam.has_model:
        return {}, otherwise
    fits = fitting_formats(exam.tokenizer)
    if exam.model.chosen_template and exam.as_stored.get(TEMPLATE_KEY) not in (None, exam.source):
        otherwise = f"This template is not the file's own, so try without it. {otherwise}"
    if len(fits) == 1 and named(fits[0]).source != exam.source:
        fix = f"{otherwise} Or put in {fits[0]}, the one format that this vocabulary fits: "
        return {TEMPLATE_KEY: named(fits[0]).source}, fix + exam.repair_command()
    choice = f"fits {', '.join(fits)}" if fits else "does not show which format it was trained on"
    how = exam.repair_command("--chat-template NAME")
    return (
        {},
        f"{otherwise} The vocabulary {choice}, so look at the model's card, and name one: {how}",
    )


def same_template_mended(exam: Exam, by_hand: str) -> tuple[dict[str, Any], str]:
    """The changes and the fix for a template with one fault. It is replaced only if nothing is lost."""
    written = turn_markers(exam.plain(PROBE, True) or "")
    is_that_format = any(marker in exam.vocabulary.ids for marker in written)
    if not is_that_format or (exam.template and "tools" in exam.template.variables):
        return {}, by_hand
    return another_template(exam, by_hand)


def stopping_on_id(model: Model | None, id: int) -> str:
    """The argument or flag that stops on `id`. It takes a free role, so no other stop token is lost."""
    taken = model.tokenizer.vocabulary.roles if model else {}
    role = next((role for role in ("eot", "eom", "fim_sep") if role not in taken), "eom")
    flag = f"--override-kv {role_key(role)}=int:{id}"
    return f"extra_stop_ids=[{id}], or in llama.cpp {flag}" if is_python() else flag


def by_repair(exam: Exam, changes: Mapping[str, Any]) -> str:
    """The wording of a fix: the repair command, and any --override-kv flags that do the same."""
    kinds = {int: "int", bool: "bool"}
    flags = [
        f"--override-kv {k}={kinds[type(v)]}:{str(v).lower()}"
        for k, v in changes.items()
        if type(v) in kinds
    ]
    instead = f"\nOr give llama.cpp {' '.join(flags)}" if len(flags) == len(changes) else ""
    return exam.repair_command() + instead


def own_turn_markers(tokenizer: Tokenizer) -> list[str]:
    """The special tokens that look like turn markers, and so show that a vocabulary is for chat."""
    vocabulary = tokenizer.vocabulary
    pairs = zip(vocabulary.texts, vocabulary.types, strict=True)
    specials = [text for text, type in pairs if type in SPECIAL]
    return [s for s in specials if _OF_A_TURN.search(s) and "return" not in s and turn_markers(s)]


def fitting_formats(tokenizer: Tokenizer) -> list[str]:
    """The named formats whose markers are all in the vocabulary, less any that are a subset of another."""
    known = tokenizer.vocabulary.ids.keys()
    fits = {name: needs for name in FORMATS if (needs := _markers_of(name)) and needs <= known}
    return [name for name, needs in fits.items() if not any(needs < more for more in fits.values())]


@cache
def _markers_of(name: str) -> frozenset[str]:
    chat = [{"role": "system", "content": "."}, *PROBE]
    return frozenset(
        turn_markers(named(name).try_render(chat, True, bos_token="", eos_token="") or "")
    )
