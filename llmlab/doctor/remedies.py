"""The changes to metadata that mend a fault, where there is one right answer, and how to say them."""

from collections.abc import Mapping
from typing import Any

from llmlab.doctor.exam import Exam
from llmlab.doctor.markers import fitting_formats
from llmlab.engine.model import TEMPLATE_KEY
from llmlab.templates.named import named
from llmlab.tokenizer.spellings import recognise
from llmlab.tokenizer.vocabulary import PREFIX


def role_key(role: str) -> str:
    return f"{PREFIX}{role}_token_id"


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
    fits = fitting_formats(exam.tokenizer)
    if len(fits) == 1 and named(fits[0]).source != exam.source:
        fix = f"{otherwise} Or put in {fits[0]}, the one format that this vocabulary fits: "
        return {TEMPLATE_KEY: named(fits[0]).source}, fix + exam.repair_command()
    choice = f"fits {', '.join(fits)}" if fits else "does not show which format it was trained on"
    how = exam.repair_command("--chat-template NAME")
    return (
        {},
        f"{otherwise} The vocabulary {choice}, so look at the model's card, and name one: {how}",
    )


def by_repair(exam: Exam, changes: Mapping[str, Any]) -> str:
    """The fix, for changes that llama.cpp can also take as flags."""
    kinds = {int: "int", bool: "bool"}
    flags = [
        f"--override-kv {k}={kinds[type(v)]}:{str(v).lower()}"
        for k, v in changes.items()
        if type(v) in kinds
    ]
    return exam.repair_command() + (
        f"   or   {' '.join(flags)}" if len(flags) == len(changes) else ""
    )
