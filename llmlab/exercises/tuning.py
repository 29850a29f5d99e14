"""The guide on fine-tuning: its chats, its two adapters for SmolLM2-135M, and its exercises."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmlab.doctor.diagnosis import diagnose
from llmlab.doctor.training.shapes import MASKED
from llmlab.exercises.marking import Hint, exercise, is_text
from llmlab.model import Model

_FOLDER = Path(__file__).with_name("tunes")
CHATS, BROKEN, CURED = (_FOLDER / name for name in ("pirate.jsonl", "broken", "cured"))
TEMPLATE = """{% for message in messages %}
{% if message.role == 'assistant' %}{{ 'Assistant: ' + message.content + eos_token }}
{%- else %}{{ message.role | capitalize + ': ' + message.content }}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}
"""


@exercise("a function", callable)
def padded_labels(collate: Callable[[list[int], int], Any], model: Model) -> Hint:
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Arr!"}]
    ids = model.prompt(chat, False).ids
    labels = list(collate(list(ids), len(ids) + 3))
    if len(labels) != len(ids) + 3:
        return f"It gives {len(labels)} labels, for a padded length of {len(ids) + 3}."
    if labels[len(ids) :] != [MASKED] * 3:
        return "The padding still counts in the loss. Its labels must be -100."
    if labels[len(ids) - 1] == MASKED:
        return "The reply's own EOS is masked too. Mask by position, and not by id."
    return None if labels[: len(ids)] == ids else "The other labels must be the ids themselves."


@exercise("text", is_text)
def reply_marker(marker: str, model: Model) -> Hint:
    examples = diagnose(model, examples=CHATS, reply_marker=marker).examples
    assert examples is not None
    if found := [finding for finding in examples.findings if finding.code == "mask-mismatch"]:
        return found[0].message
    row = examples[0]
    learnt = "".join(
        token.text for token, counts in zip(row.tokens, row.mask, strict=True) if counts
    )
    return (
        None
        if learnt.startswith(" Arr")
        else f"The loss covers {learnt!r}, and not the reply alone."
    )
