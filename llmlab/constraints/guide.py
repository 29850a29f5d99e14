"""`Guide`: follows a reply token by token, and says which tokens may come next."""

import codecs
import json
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from llmlab.arrays import Bools
from llmlab.constraints.constraint import Constraint
from llmlab.constraints.grammar import grammar_for
from llmlab.errors import InputError
from llmlab.parsing.format import ReplyFormat
from llmlab.parsing.parser import Parser, State
from llmlab.sampling.trace import Mask
from llmlab.stopping import StopRules
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPECIAL = b"\xff"  # to llguidance, a token that starts with this byte is no text


class Guide:
    """Ask for `masks` before each token, and then `accept` the one that was drawn.

    The parser tells it when a thought is open, and when a call has begun. `format` is the template's.
    """

    def __init__(
        self,
        constraint: Constraint,
        format: ReplyFormat,
        parser: Parser,
        tokenizer: Tokenizer,
        rules: StopRules,
    ) -> None:
        self._parser, self._tokenizer, self._rules = parser, tokenizer, rules
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._budget, self._thought_tokens = constraint.reasoning_budget, 0
        self.notes: list[str] = []
        self._forced: list[int] = []  # the rest of the marker that is closing the thought

        tools, is_thinking = json.dumps(parser.tools), parser.state == State.THOUGHT
        self.grammar = grammar_for(constraint, format, tools, is_thinking, tokenizer)
        self._matcher: LLMatcher | None = None  # None while the grammar sleeps
        self._may_wake = bool(self.grammar and self.grammar.is_lazy)
        if self.grammar:
            first = _compiled(self.grammar.lark, self.grammar.name, tokenizer, rules.shown)
            self._start = first.deep_copy()
        if self.grammar and not self.grammar.is_lazy:
            begun = parser.begun.lstrip() if self.grammar.has_the_start else ""
            if not self._wake(begun.encode()):
                raise InputError(
                    f"The reply starts with the prefill {begun[-80:]!r}, which {self.grammar.name} "
                    "does not allow. Leave out one of the two."
                )
        self._check_budget()

    def masks(self) -> tuple[Mask, ...]:
        """What is allowed for the next token. With no mask, everything is."""
        masks = []
        if self._matcher and self.grammar:
            try:
                masks.append(Mask("grammar", self.grammar.name, self._allowed(self._matcher)))
            except InputError as error:
                if not self.grammar.is_lazy:
                    raise
                self._matcher = None  # nobody asked for this one, so the reply goes on without it
                self.notes.append(f"{error} The rest of the tool call is not constrained.")
        if self._forced:
            only = np.arange(len(self._tokenizer)) == self._forced[0]
            masks.append(Mask("reasoning_budget", str(self._budget), only))
        return tuple(masks)

    def accept(self, token: Token) -> None:
        if token.id in self._rules.ids:
            return
        self._thought_tokens += self._parser.state == State.THOUGHT
        if self._may_wake or self._budget is not None:  # nothing else needs the parser
            self._parser.feed(self._utf8.decode(self._rules.printed(token)))
        if self._matcher:
            self._matcher.consume_token(token.id)
        elif self._may_wake and (call := self._parser.open_call) is not None:
            # The token that opened the call may hold more. If that is wrong already, nothing can help.
            self._may_wake = False
            self._wake(call.encode() + self._utf8.getstate()[0])
        self._forced = self._forced[1:]
        self._check_budget()

    def _allowed(self, matcher: "LLMatcher") -> Bools:
        """[vocabulary]: whether the grammar can go on with each token."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise InputError(f"The grammar cannot go on: {_first_line(matcher.get_error())}.")
        allowed = np.unpackbits(bits, count=len(self._tokenizer), bitorder="little").view(bool)
        allowed[list(self._rules.ids)] = matcher.is_accepting()  # it may end only when it is whole
        return allowed

    def _wake(self, written: bytes) -> bool:
        """Start the grammar after these bytes. False if it does not allow them."""
        ids = [len(self._tokenizer) + byte for byte in written]
        self._matcher = self._start if self._start.consume_tokens(ids) else None
        return self._matcher is not None

    def _check_budget(self) -> None:
        is_spent = self._budget is not None and self._thought_tokens >= self._budget
        is_mid_character = bool(self._utf8.getstate()[0])
        thought = self._parser.format.thought
        if self._parser.state != State.THOUGHT:
            self._forced = []
        elif is_spent and thought and not (self._forced or is_mid_character):
            self._forced = self._tokenizer.encode(thought.closes.text.strip(), add_special=False)


@lru_cache(maxsize=32)
def _compiled(lark: str, name: str, tokenizer: Tokenizer, shown: frozenset[int]) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=20_000, step_max_items=2_000_000, verbose_errors=False)
    matcher = LLMatcher(_vocabulary(tokenizer, shown), lark, log_level=0, limits=limits)
    if matcher.is_error():
        raise InputError(
            f"The grammar for {name} cannot be used: {_first_line(matcher.get_error())}."
        )
    return matcher


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, shown: frozenset[int]) -> "LLTokenizer":
    """The vocabulary as a trie of bytes, which llguidance walks to find every token that fits."""
    from llguidance import LLTokenizer, TokenizerWrapper

    size, rules = len(tokenizer), StopRules(frozenset(), (), None, None, shown)
    pieces = [rules.printed(t) or _SPECIAL + t.piece for t in tokenizer.tokens(range(size))]

    class Pieces:
        # After the model's tokens come one for each byte, with which `_wake` feeds text, and an end.
        tokens = (*pieces, *(bytes([byte]) for byte in range(255)), _SPECIAL + b"<end>")
        eos_token_id, bos_token_id = size + 255, None

        def __call__(self, text: bytes) -> list[int]:
            return [size + byte for byte in text]

    return LLTokenizer(TokenizerWrapper(Pieces()), slices=LLTokenizer.json_slices())


def _first_line(error: str) -> str:
    return error.strip().partition("\n")[0][:200].rstrip(".")
