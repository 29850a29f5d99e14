"""A checkpoint's tokenizer and chat template, as GGUF metadata."""

from collections.abc import Iterator, Mapping
from typing import Any

from llmlab.checks import optional, required
from llmlab.errors import FileError, UnsupportedError
from llmlab.files import read_text
from llmlab.sources.conversion.checkpoint import Checkpoint
from llmlab.sources.conversion.pretokenizer import pretokenizer_name
from llmlab.tokenizer.token import TokenType
from llmlab.tokenizer.vocabulary import PREFIX

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ADDS = ("add_bos_token", "add_eos_token")


def tokenizer_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    tokenizer = checkpoint.optional_json("tokenizer.json")
    if not tokenizer:
        raise FileError(f"{checkpoint.name} has no tokenizer.json. Save the tokenizer beside it.")
    settings = checkpoint.optional_json("special_tokens_map.json")
    settings |= checkpoint.optional_json("tokenizer_config.json")
    try:
        keys = _byte_level(tokenizer, optional(checkpoint.config, "vocab_size", 0))
        keys |= _roles(settings, checkpoint.config, keys["tokens"])
        keys |= _added_around(tokenizer, keys)
        keys |= {key: settings[key] for key in _ADDS if isinstance(settings.get(key), bool)}
        templates = dict(_templates(checkpoint, settings))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise FileError(
            f"The tokenizer files of {checkpoint.name} are not as transformers writes them "
            f"({error!r}). Save them again with save_pretrained."
        ) from error
    return {PREFIX + key: value for key, value in keys.items()} | templates


def _byte_level(tokenizer: Mapping[str, Any], rows: int) -> dict[str, Any]:
    model = required(tokenizer, "model", dict)
    if model.get("type", "BPE") != "BPE" or model.get("byte_fallback"):
        raise UnsupportedError(
            "llmlab converts only byte-level BPE tokenizers, and this is not one."
        )
    if (pre := pretokenizer_name(tokenizer)) is None:
        raise UnsupportedError(
            "This tokenizer cuts or rewrites text in a way that llmlab knows no GGUF name for, "
            "so a converted file would give wrong ids."
        )
    entries = {id: (text, TokenType.NORMAL) for text, id in model["vocab"].items()}
    entries |= {t["id"]: (t["content"], _added_type(t)) for t in tokenizer.get("added_tokens", [])}
    if rows and max(entries) >= rows:
        raise FileError(
            f"The tokenizer has ids up to {max(entries)}, but vocab_size is {rows}. After adding "
            "tokens, call resize_token_embeddings and save the model again."
        )
    # Embeddings are often padded to a round number of rows, and each row needs a token.
    table = [
        entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(rows or len(entries))
    ]
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [text for text, _ in table],
        "token_type": [int(type) for _, type in table],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]],
    }


def _added_type(token: Mapping[str, Any]) -> TokenType:
    """Publishers forget to flag their markers, so one that looks like <|this|> counts as well."""
    text = token["content"]
    is_marker = text[:2] + text[-2:] in ("<||>", "<｜｜>")
    return TokenType.CONTROL if token.get("special") or is_marker else TokenType.USER_DEFINED


def _roles(
    settings: Mapping[str, Any], config: Mapping[str, Any], tokens: list[str]
) -> dict[str, int]:
    """The tokenizer's own choice comes first, as in llama.cpp's converter, then config.json's."""
    roles = {}
    for role, name in _ROLES.items():
        text, id = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = text["content"] if isinstance(text, dict) else text
        if text in tokens:
            id = tokens.index(text)
        elif isinstance(id, list):
            id = id[0]
        if id is not None and 0 <= id < len(tokens):
            roles[f"{name}_token_id"] = id
    return roles


def _added_around(tokenizer: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, bool]:
    """Whether the post-processor puts BOS before a text, and EOS after it."""
    processor = tokenizer.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    layout: list[Any] = next((step["single"] for step in steps if "single" in step), [{}])

    def is_role(item: Mapping[str, Any], role: str) -> bool:
        id = keys.get(f"{role}_token_id")
        return id is not None and bool(item.get("SpecialToken", {}).get("id") == keys["tokens"][id])

    return {"add_bos_token": is_role(layout[0], "bos"), "add_eos_token": is_role(layout[-1], "eos")}


def _templates(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    given = settings.get("chat_template") or checkpoint.optional_json("chat_template.json").get(
        "chat_template", []
    )
    named = (
        {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
    )
    if (path := checkpoint.folder / "chat_template.jinja").is_file():
        named["default"] = read_text(path)
    for name, source in named.items():
        yield "tokenizer.chat_template" + ("" if name == "default" else f".{name}"), source
