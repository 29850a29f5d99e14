"""Type a text and see its tokens. Click one to replay the merges that made it."""

from markupsafe import Markup

from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views.merges import history_view, tokens_view
from llmlab.views.prompt import source_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import checkbox, row, text_box

EXAMPLE = "Tokenizers don't see letters: strawberry, 12345, naïve 🍓"


class TokenizerExplorer(Explorer):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self._clicked: Token | None = None
        self._tokenizer = tokenizer
        self.text = text_box(EXAMPLE, 3)
        self.add_special = checkbox("Add BOS and EOS, if this vocabulary does", True)
        self.parse_special = checkbox("Read control tokens in the text", True)
        self.follow(self.text, self.add_special, self.parse_special)
        self.children = [
            self.text,
            row(self.add_special, self.parse_special),
            self.problem,
            self.pane,
        ]
        self.compute()
        self.redraw()

    def view(self) -> Markup:
        view = tokens_view(self._text, self.shown, self._index)
        return (
            view + history_view(self._tokenizer.history(self.shown[self._index]))
            if self.shown
            else view
        )

    def typed(self) -> Markup:
        return source_view("Text", self.text.value)

    def pick(self, kind: str, number: int) -> None:
        if number < len(self.shown):
            self._index, self._clicked = number, self.shown[number]

    def compute(self) -> None:
        text = self.text.value
        self.shown = self._tokenizer.tokenize(
            text, self.add_special.value, self.parse_special.value
        )
        self._text = text
        merged = [0 if token.special else len(token.piece) for token in self.shown[:500]]
        self._index = merged.index(max(merged)) if merged else 0  # the longest has most to show
        if self._clicked in self.shown:
            self._index = self.shown.index(self._clicked)
