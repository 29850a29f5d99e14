"""What one more message adds to a prompt. It is not always only an addition."""

from dataclasses import dataclass, field

from llmlab.cache.plan import common_prefix
from llmlab.engine.prompt import Prompt
from llmlab.templates.rendered import Span, overlapping


@dataclass(frozen=True)
class Rewrite:
    """The template changed text that it had already written."""

    at: int  # the first character that differs
    old: str  # what stood there, to the end of the earlier prompt
    span: Span  # where that character came from


@dataclass(frozen=True)
class Addition:
    """`after.ids` is `before.ids[:kept] + ids`. `text` follows the text that the two have in common."""

    text: str
    ids: list[int]
    kept: int
    rewrite: Rewrite | None
    before: Prompt = field(repr=False)
    after: Prompt = field(repr=False)


def addition(before: Prompt, after: Prompt) -> Addition:
    same, kept = common_prefix(before.text, after.text), common_prefix(before.ids, after.ids)
    span = next(overlapping(before.spans, same, same + 1), None)
    rewrite = Rewrite(same, before.text[same:], span) if span else None
    return Addition(after.text[same:], after.ids[kept:], kept, rewrite, before, after)
