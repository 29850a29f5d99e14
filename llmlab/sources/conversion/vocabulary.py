"""A checkpoint's tokenizer and chat template, as GGUF metadata."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from llmlab.checks import required
from llmlab.errors import FileError, UnsupportedError
from llmlab.files import read_text
from llmlab.habits import Habits
from llmlab.sources.conversion.beyond import with_stop_ids
from llmlab.sources.conversion.checkpoint import Checkpoint
from llmlab.sources.conversion.tokens import (
    UNKNOWN_PRETOKENIZER,
    added_tokens,
    steps_of,
    token_keys,
)
from llmlab.tokenizer.vocabulary import PREFIX, read_vocabulary

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ADDS = ("add_bos_token", "add_eos_token")


def tokenizer_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = checkpoint.optional_json("special_tokens_map.json")
    settings |= checkpoint.optional_json("tokenizer_config.json")
    with _trusting_layout(checkpoint):
        keys = token_keys(checkpoint, settings)
        keys |= _roles(settings, checkpoint.config, keys["tokens"])
        keys |= _added_around(checkpoint.tokenizer, keys) if checkpoint.tokenizer else {}
    keys |= {key: settings[key] for key in _ADDS if isinstance(settings.get(key), bool)}
    if keys["model"] == "llama" and isinstance(settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = settings["add_prefix_space"]
    metadata = {PREFIX + key: value for key, value in keys.items()}
    with suppress(FileError):  # the tokenizer will say so, when it is used
        metadata |= with_stop_ids(metadata, checkpoint.stop_ids)
    return metadata


def habits_of(checkpoint: Checkpoint) -> Habits:
    with _trusting_layout(checkpoint):
        added = dict(added_tokens(checkpoint, checkpoint.optional_json("tokenizer_config.json")))
        flagged = {
            name: frozenset(id for id, token in added.items() if token.get(name))
            for name in ("lstrip", "rstrip", "single_word")
        }
        normalizers, cutters = (
            steps_of(checkpoint.tokenizer.get(name)) for name in ("normalizer", "pre_tokenizer")
        )
        schemes = [s.get("prepend_scheme", "always") for s in cutters if s["type"] == "Metaspace"]
        return Habits(
            checkpoint.stop_ids,
            nfc=any(step["type"] == "NFC" for step in normalizers),
            space_prefix=next((scheme for scheme in schemes if scheme != "never"), None),
            lstrip=flagged["lstrip"],
            rstrip=flagged["rstrip"],
            single_word=flagged["single_word"],
        )


def template_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    with _trusting_layout(checkpoint):
        return dict(_templates(checkpoint, checkpoint.optional_json("tokenizer_config.json")))


@contextmanager
def _trusting_layout(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise FileError(
            f"The tokenizer files of {checkpoint.name} are not as transformers writes them "
            f"({error!r}). Save them again with save_pretrained."
        ) from error


def check_tokenizer(checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> None:
    """Before a file is written: would it give the ids that the checkpoint does?"""
    vocabulary = read_vocabulary(metadata)
    if vocabulary.model in ("t5", "bert") or vocabulary.pre.startswith(UNKNOWN_PRETOKENIZER):
        raise UnsupportedError(
            "This tokenizer cuts or rewrites text in a way that llmlab knows no GGUF name for, "
            "so a converted file would give wrong ids."
        )
    if len(vocabulary.texts) > (rows := required(checkpoint.config, "vocab_size", int)):
        raise FileError(
            f"The tokenizer has {len(vocabulary.texts):,} tokens, but vocab_size is {rows:,}. After "
            "adding tokens, call resize_token_embeddings and save the model again."
        )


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
