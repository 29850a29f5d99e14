"""What a llama-server's ids stand for: from the header, or else as learnt from the server."""

from collections.abc import Mapping
from typing import Any

from llmlab.engine.model import Model
from llmlab.engine.remote.link import Link
from llmlab.tokenizer.token import Token, TokenType


class LlamaTokens:
    def __init__(self, link: Link, header: Model | None, route: Mapping[str, str]) -> None:
        self._link, self._header, self._route = link, header, route
        self._known: dict[int, Token] = {}

    def tokenize(self, text: str, add_special: bool = True) -> list[Token]:
        """With the server's own pieces, so that a header that differs is found out."""
        tokens = []
        for entry in self._tokenize(text, add_special=add_special, with_pieces=True):
            id, piece = entry["id"], entry["piece"]
            piece = piece.encode() if isinstance(piece, str) else bytes(piece)
            ours = self._from_header(id)
            tokens.append(ours if ours and ours.piece == piece else self._learn(id, piece))
        return tokens

    def token(self, id: int, printed: bytes = b"") -> Token:
        """`printed` saves asking. It is empty for a control token."""
        if token := self._from_header(id) or self._known.get(id):
            return token
        body = {**self._route, "tokens": [id]}
        piece = printed or self._link.ask("/detokenize", body)["content"].encode()
        if not printed and "\ufffd".encode() in piece:  # part of a character, whose bytes are lost
            return Token(id, b"", TokenType.UNDEFINED)
        return self._learn(id, piece)

    def _from_header(self, id: int) -> Token | None:
        if self._header and 0 <= id < len(self._header.tokenizer):
            return self._header.tokenizer.tokens([id])[0]
        return None

    def _learn(self, id: int, piece: bytes) -> Token:
        if id not in self._known:
            text = piece.decode(errors="replace")
            # Only a control token is read differently with `parse_special` off.
            is_control = (
                len(text) > 2
                and text[0] in "<["
                and (self._tokenize(text) != self._tokenize(text, parse_special=False))
            )
            self._known[id] = Token(
                id, piece, TokenType.CONTROL if is_control else TokenType.NORMAL
            )
        return self._known[id]

    def _tokenize(self, text: str, **options: bool) -> list[Any]:
        return self._link.ask("/tokenize", {**self._route, "content": text, **options})["tokens"]
