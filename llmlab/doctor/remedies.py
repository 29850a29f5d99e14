"""The changes to metadata that mend a fault, where there is one right answer, and how to say them."""

from collections.abc import Mapping
from typing import Any

from llmlab.doctor.exam import Exam
from llmlab.doctor.markers import fitting_formats
from llmlab.doctor.wording import is_python
from llmlab.model import Model
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.templates.probe import PROBE, turn_markers
from llmlab.templates.template import named
from llmlab.tokenizer.spellings import recognise
from llmlab.tokenizer.vocabulary import PREFIX


def role_key(role: str) -> str:
    return f"{PREFIX}{'padding' if role == 'pad' else role}_token_id"


def stopping_on(exam: Exam, id: int) -> dict[str, Any]:
    """Give `id` a role that stops generation, so that nothing which stopped it ceases to."""
    vocabulary, roles = exam.vocabulary, ["eos", "eot", "eom"]
    if vocabulary.add_eos or (exam.template and "eos_token" in exam.template.variables):
        roles.remove("eos")  # another EOS would change the prompt too
    for role in roles:
        stop_ids, _ = recognise(vocabulary.ids, {**vocabulary.roles, role: id})
        if stop_ids >= vocabulary.stop_ids | {id}:
            return {role_key(role): id}
    return {}


def another_template(exam: Exam, otherwise: str) -> tuple[dict[str, Any], str]:
    """The changes and the fix for a template that is no good. `otherwise` is the fix by hand."""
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
    """For a fault in one part of a template. Its format stands in only if nothing else is lost."""
    written = turn_markers(exam.plain(PROBE, True) or "")
    is_that_format = any(marker in exam.vocabulary.ids for marker in written)
    if not is_that_format or (exam.template and "tools" in exam.template.variables):
        return {}, by_hand
    return another_template(exam, by_hand)


def stopping_on_id(model: Model | None, id: int) -> str:
    """With a role that is still free, so that no other stop token is lost."""
    taken = model.tokenizer.vocabulary.roles if model else {}
    role = next((role for role in ("eot", "eom", "fim_sep") if role not in taken), "eom")
    flag = f"--override-kv {role_key(role)}=int:{id}"
    return f"extra_stop_ids=[{id}], or in llama.cpp {flag}" if is_python() else flag


def by_repair(exam: Exam, changes: Mapping[str, Any]) -> str:
    """The fix, for changes that llama.cpp can also take as flags."""
    kinds = {int: "int", bool: "bool"}
    flags = [
        f"--override-kv {k}={kinds[type(v)]}:{str(v).lower()}"
        for k, v in changes.items()
        if type(v) in kinds
    ]
    instead = f"\nOr give llama.cpp {' '.join(flags)}" if len(flags) == len(changes) else ""
    return exam.repair_command() + instead
