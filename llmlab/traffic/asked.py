"""A model's template and tokens, asked of the server that runs it, for a proxy that was given no header."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from llmlab.client.connection import Connection
from llmlab.doctor.exam import StandIn
from llmlab.gguf import GGUFFile
from llmlab.gguf.values import to_stored
from llmlab.model import Model
from llmlab.modelfile import parse
from llmlab.prompts.diff import stand_in_file
from llmlab.templates.environment import LLAMA_CPP, OLLAMA
from llmlab.tokenizer.token import Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.traffic.reader import Reader


class AskedTokenizer(Tokenizer):
    """llama-server's /tokenize. It knows only the tokens that it has seen there."""

    def __init__(self, stand_in: Model, connection: Connection) -> None:
        super().__init__(stand_in.file.metadata)
        self._connection, self._seen = connection, dict[int, Token]()

    def encode(self, text: str, add_special: bool = True, *_: Any, **__: Any) -> list[int]:
        body = {"content": text, "add_special": add_special}
        ids = self._connection.ask("/tokenize", body)["tokens"]
        if not self._seen.keys() >= {*ids}:
            for each in self._connection.ask("/tokenize", body | {"with_pieces": True})["tokens"]:
                piece = each["piece"]  # a list of bytes, if it is not whole characters
                is_marker = (
                    isinstance(piece, str) and len(piece) > 2 and piece in self.vocabulary.ids
                )
                data = piece.encode() if isinstance(piece, str) else bytes(piece)
                kind = TokenType.CONTROL if is_marker else TokenType.NORMAL
                self._seen.setdefault(each["id"], Token(each["id"], data, kind))
        return list(ids)

    def tokens(self, ids: Iterable[int]) -> list[Token]:
        return [self._seen[id] for id in ids]


def of_llama_server(connection: Connection, props: Mapping[str, Any]) -> Reader:
    """The template runs here, on a stand-in vocabulary that has the server's BOS and EOS."""
    file = stand_in_file(
        {"default": props["chat_template"]}, str(props.get("model_alias") or "The model")
    )
    roles = [props.get("bos_token") or "<s>", props.get("eos_token") or "</s>"]
    tokens = list(file.metadata["tokenizer.ggml.tokens"])
    types = list(file.metadata["tokenizer.ggml.token_type"])
    new = [text for text in dict.fromkeys(roles) if text not in tokens]
    vocabulary: dict[str, Any] = {
        "tokens": tokens + new,
        "token_type": types + [int(TokenType.CONTROL)] * len(new),
    }
    vocabulary |= {
        f"{r}_token_id": (tokens + new).index(t) for r, t in zip(("bos", "eos"), roles, strict=True)
    }
    added = connection.ask("/tokenize", {"content": "", "add_special": True})["tokens"]
    changes = {
        f"tokenizer.ggml.{k}": v for k, v in {**vocabulary, "add_bos_token": bool(added)}.items()
    }
    model = StandIn(file.with_metadata(changes))
    return Reader(model, LLAMA_CPP, AskedTokenizer(model, connection))


def of_ollama(connection: Connection, name: str) -> Reader:
    """Ollama shows its Modelfile, and nearly all of the GGUF's header."""
    shown = connection.ask("/api/show", {"model": name, "verbose": True})
    stored = {
        key: to_stored(key, value)
        for key, value in {**shown["model_info"], "general.name": name}.items()
        if value is not None and key != "general.parameter_count"
    }
    modelfile = parse(shown["modelfile"], f"Ollama's Modelfile for {name}")
    modelfile = replace(modelfile, template=shown.get("template") or "", is_created=True)
    return Reader(Model(GGUFFile(f"ollama:{name}", stored, dict, modelfile=modelfile)), OLLAMA)
