"""A text's tokens, and the merges that made one of them."""

from collections.abc import Sequence

from markupsafe import Markup

from llmlab.tokenizer.history import History
from llmlab.tokenizer.token import Token
from llmlab.views.page import fill
from llmlab.views.visible import visible_text


def tokens_view(text: str, tokens: Sequence[Token], picked: int) -> Markup:
    return fill("tokenized", text=text, tokens=tokens, picked=picked)


def history_view(history: History) -> Markup:
    return fill("merges", history=history)


def history_lines(history: History) -> list[str]:
    states = [("", history.start), *((f"{m.rank:g}", m.pieces) for m in history.merges)]
    return [f"{rank:>12}  {' '.join(map(visible_text, pieces))}" for rank, pieces in states]
