"""The kinds of fault that a training example can have, each with its cure."""

from collections.abc import Callable
from typing import NamedTuple

from llmlab.doctor.finding import Evidence
from llmlab.doctor.training.shapes import MASKED


class Kind(NamedTuple):
    """A fault. Its text completes a sentence that starts with the row's name."""

    code: str
    what: str
    fix: str


# Evidence is made only for the first row of each kind.
Fault = tuple[Kind, Callable[[], Evidence]]

_MEND = "Mend the row, or leave it out."
UNREADABLE = Kind("example-invalid", "cannot be read", _MEND)
MISSHAPEN = Kind(
    "example-invalid",
    "is not a training example",
    f"{_MEND} If every row is so, rename the columns or the roles to those named here.",
)
REFUSED = Kind(
    "example-invalid",
    "is refused by the template",
    "Check the order of its roles, that each content is text, and that it has any tools that the "
    "template needs.",
)
EMPTY = Kind("example-invalid", "has an empty reply, which teaches the model to say nothing", _MEND)
NO_PREFERENCE = Kind(
    "example-invalid",
    "has the same reply as chosen and as rejected, so there is nothing to learn",
    _MEND,
)
OTHER_PROMPTS = Kind("example-invalid", "has different prompts for chosen and for rejected", _MEND)
ODD_ROLE = Kind(
    "example-invalid",
    "has a role that clients do not send",
    "Rename it to system, user, assistant or tool.",
)
UNFINISHED = Kind(
    "example-invalid", "has a thought that never closes, so it was probably cut off", _MEND
)
TEXT_ARGUMENTS = Kind(
    "training-mismatch",
    "has a tool call whose arguments are JSON text, which the engine parses and transformers does not",
    "Replace each call's arguments with json.loads(arguments).",
)
UNSPELLABLE = Kind("example-invalid", "has a character that the vocabulary cannot spell", _MEND)
CONTROL_TOKEN = Kind(
    "control-token-in-content",
    "spells a control token in a message, and the trainer will read it as the real one",
    "Take it out. The template writes the markers itself.",
)
DROPPED = Kind(
    "content-dropped",
    "has a message that the template leaves out",
    "Give it a role that the template knows.",
)
TOOLS_DROPPED = Kind(
    "content-dropped",
    "has tools or a tool call that the template leaves out",
    "Train and serve with a template that has tools.",
)
THOUGHT_LOST = Kind(
    "reasoning-dropped",
    "has reasoning in its last reply that the template throws away, so the model never learns it",
    "Train with a template that keeps reasoning, or make the text yourself.",
)
OLD_THOUGHT_LOST = Kind(
    "reasoning-dropped",
    "has reasoning in an earlier reply that the template throws away, so that reply is learnt without it",
    "Make one row for each reply, and count only the last reply of a row in the loss.",
)
OTHER_IDS = Kind(
    "training-mismatch",
    "has other ids than the same chat gets when it is served, so the model is tuned for prompts that "
    "it will never see",
    "Make the training text with the serving template, and tokenize it whole, with "
    "add_special_tokens=False. Or serve with the template that it was trained on.",
)
NO_STOP = Kind(
    "training-mismatch",
    "has no stop token after its reply, so the model will never learn to stop",
    "End each reply with the template's closer or EOS. If your trainer adds that, check the "
    "ids that it makes.",
)
ALL_MASKED = Kind(
    "training-mismatch",
    "has every label masked, so the model learns nothing from it",
    "If the collator seeks a marker for the reply, give it the ids that the marker has in its place.",
)
STOP_MASKED = Kind(
    "training-mismatch",
    f"has its stop token masked out of the loss (the label is {MASKED}), so the model will never learn "
    "to write it",
    "Pad with a token other than the end token, or mask by position and not by id.",
)
_LONGER = "Raise the trainer's maximum length, or leave out the rows that pass it."
REPLY_CUT = Kind("example-truncated", "is cut off before its reply", _LONGER)
STOP_CUT = Kind(
    "example-truncated",
    "is cut off before its stop token, so it teaches the model to go on",
    _LONGER,
)
SHIFTED = Kind(
    "mask-mismatch",
    "has labels that are not its ids",
    "Copy the ids as the labels, and mask some. transformers shifts them by one itself.",
)
REPLY_MASKED = Kind(
    "mask-mismatch",
    "has the text of its last reply masked out of the loss, so the model never learns it",
    "Check that the mask, or the reply marker, picks the assistant's turns and not the user's.",
)
PADDING_LEARNT = Kind(
    "mask-mismatch",
    "has labels on its padding, which count in the loss whatever the attention mask says",
    f"Set the padding's labels to {MASKED}.",
)
FUSED = Kind(
    "mask-mismatch",
    "has a prompt whose last token joins with its completion's first, so the loss starts in the wrong place",
    "Move any space at the end of the prompt to the start of the completion.",
)
STOP_UNMARKED = Kind(
    "mask-mismatch",
    "has its stop token outside {% generation %}, so the model will never learn to write it",
    "Put the closer inside {% generation %}, and that outside any macro or {% set %}.",
)


def said(caption: str, text: str = "") -> Callable[[], Evidence]:
    return lambda: Evidence(caption, text=text[:200])
