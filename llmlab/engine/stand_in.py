"""A model for a template that came without one."""

from collections.abc import Mapping

from llmlab.engine.model import TEMPLATE_KEY, Model
from llmlab.gguf import GGUFFile
from llmlab.gguf.values import to_stored
from llmlab.templates.markers import is_in_capitals, is_unmistakable, spelled_in
from llmlab.tokenizer.byte_level import spell
from llmlab.tokenizer.token import TokenType


class StandIn(Model):
    """It has a template, no weights, and a vocabulary of the bytes and the template's markers."""


def template_keys(sources: Mapping[str, str]) -> dict[str, str]:
    """Templates, by name, as a file's metadata has them."""
    return {f"{TEMPLATE_KEY}.{name}".removesuffix(".default"): s for name, s in sources.items()}


def stand_in(sources: Mapping[str, str], name: str = "The template") -> StandIn:
    spelled = (text for _, text in spelled_in("".join(sources.values())))
    own = (text for text in spelled if is_unmistakable(text) or is_in_capitals(text))
    markers = list(dict.fromkeys(["<s>", "</s>", *own]))
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": markers + [spell(bytes([byte])) for byte in range(256)],
        "token_type": [int(TokenType.CONTROL)] * len(markers) + [int(TokenType.NORMAL)] * 256,
        "merges": [],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata |= {"general.name": name, **template_keys(sources)}
    return StandIn(GGUFFile(name, {k: to_stored(k, v) for k, v in metadata.items()}, dict))
