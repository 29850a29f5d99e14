"""Type a text and see its tokens. Click one to replay the merges that made it."""

import ipywidgets
from markupsafe import Markup

from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views.merges import history_view, tokens_view
from llmlab.widgets.base import Explorer, checkbox, row

EXAMPLE = "Tokenizers don't see letters: strawberry, 12345, naïve 🍓"


class TokenizerExplorer(Explorer):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self.text = ipywidgets.Textarea(
            EXAMPLE, rows=3, layout={"width": "auto", "max_width": "976px"}
        )
        self.add_special = checkbox("Add BOS and EOS, if this vocabulary does", True)
        self.parse_special = checkbox("Read control tokens in the text", True)
        self.follow(self._tokenize, self.text, self.add_special, self.parse_special)
        self.children = [
            self.text,
            row(self.add_special, self.parse_special),
            self.problem,
            self.pane,
        ]
        self._tokenize()
        self.redraw()

    def view(self) -> Markup:
        view = tokens_view(self._text, self.value, self._index)
        return (
            view + history_view(self._tokenizer.history(self.value[self._index]))
            if self.value
            else view
        )

    def pick(self, kind: str, number: int) -> None:
        if number < len(self.value):
            self._index = number
            self.redraw()

    def _tokenize(self) -> None:
        text = self.text.value
        self.value = self._tokenizer.tokenize(
            text, self.add_special.value, self.parse_special.value
        )
        self._text = text
        merged = [0 if token.special else len(token.piece) for token in self.value[:500]]
        self._index = merged.index(max(merged)) if merged else 0  # the longest has most to show
