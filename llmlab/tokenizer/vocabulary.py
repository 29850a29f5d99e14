"""A model's tokens, their types and their roles, read from its metadata as llama.cpp reads them.

llama.cpp recognises some tokens by their spelling, whatever the file says of them. The lists of
spellings here are from its `src/llama-vocab.cpp`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmlab.checks import optional, required, required_list
from llmlab.errors import FileError, warn
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS
from llmlab.tokenizer.token import HIDDEN, SPECIAL, TokenType

PREFIX = "tokenizer.ggml."

END_OF_GENERATION = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<|calls|>",
    "<|flush|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "</s>",
    "<eos>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[",
    "<｜end▁of▁sentence｜>", "<|eot|>", "<|ifm|im_end|>",
)  # fmt: skip

# The fill-in-the-middle roles of code models. A spelling counts only if the file names no token.
FILL_IN = {
    "fim_pre": (
        "<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
        "<|code_prefix|>", "<|prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
        "<|code_suffix|>", "<|suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
        "<|code_middle|>", "<|middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip

STOPPING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
ALWAYS_PRINTED = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")  # gpt-oss

_ROLE_KEYS = {
    **{role: role for role in ("bos", "eos", "eot", "eom", *FILL_IN)},
    "unknown": "unk",
    "padding": "pad",
    "prefix": "fim_pre",  # three older names
    "suffix": "fim_suf",
    "middle": "fim_mid",
}
_DEFAULT_ROLES = {"gpt2": {"bos": 11, "eos": 11}, "llama": {"unk": 0, "bos": 1, "eos": 2}}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    model: str  # the algorithm, by llama.cpp's name for it: "gpt2" is byte-level BPE
    pre: str  # the pre-tokenizer's name, or "" if the file has none
    texts: list[str] = field(repr=False)  # by id, spelled as in the file
    types: list[TokenType] = field(repr=False)
    ids: dict[str, int] = field(repr=False)
    control_ids: frozenset[int] = field(repr=False)  # by the file's own types, or by llama.cpp's
    roles: Mapping[str, int]  # "bos", "eos", "pad" and the like
    stop_ids: frozenset[int]
    add_bos: bool
    add_eos: bool
    prefix: str  # SentencePiece puts a space before a text, and again after each special token

    @property
    def is_gemma4(self) -> bool:
        return _is_gemma4(self.model, self.pre)

    def role_text(self, role: str) -> str:
        return self.texts[self.roles[role]] if role in self.roles else ""


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    if PREFIX + "tokens" not in metadata:
        is_adapter = metadata.get("general.type") == "adapter"
        how = ", and give this adapter as lora= or --lora" * is_adapter
        raise FileError(f"This file has no vocabulary. Open the model that it belongs to{how}.")
    model, pre = required(metadata, PREFIX + "model", str), optional(metadata, PREFIX + "pre", "")
    spelled = required_list(metadata, PREFIX + "tokens", str)
    texts = [text or f"[EMPTY_{id}]" for id, text in enumerate(spelled)]
    ids, roles = _index(texts), _roles(metadata, model, len(texts))
    stop_ids, overruled = recognise(ids, roles)
    types = _types(metadata, len(texts))
    control_ids = {id for id, type in enumerate(types) if type in HIDDEN}
    for id, type in overruled.items():
        types[id] = type
    control_ids |= {id for id, type in overruled.items() if type != TokenType.NORMAL}
    pretokenizer = PRETOKENIZERS.get(pre) if model == "gpt2" else None
    usually_adds_bos = pretokenizer.add_bos if pretokenizer else model == "llama"
    add_bos = optional(metadata, PREFIX + "add_bos_token", usually_adds_bos)
    adds_space = model == "llama" and optional(metadata, PREFIX + "add_space_prefix", True)
    return Vocabulary(
        model=model,
        pre=pre,
        texts=texts,
        types=types,
        ids=ids,
        control_ids=frozenset(id for id in control_ids if types[id] in SPECIAL),
        roles=roles,
        stop_ids=stop_ids,
        add_bos=(add_bos or _is_gemma4(model, pre)) and "bos" in roles,
        add_eos=optional(metadata, PREFIX + "add_eos_token", False) and "eos" in roles,
        prefix=" " if adds_space else "",
    )


def recognise(
    ids: Mapping[str, int], declared: Mapping[str, int]
) -> tuple[frozenset[int], dict[int, TokenType]]:
    """Find, by their spelling, the ids that end generation and the tokens whose type is overruled.

    `ids` is the vocabulary, and `declared` the file's own id for each role, such as "eos".
    """
    guessed = {
        role: found[0]
        for role, spellings in FILL_IN.items()
        if role not in declared and (found := [ids[text] for text in spellings if text in ids])
    }
    roles = {**guessed, **declared}
    enders = {ids[text] for text in END_OF_GENERATION if text in ids}
    stops = enders | {roles[role] for role in STOPPING_ROLES if role in roles}
    types = dict.fromkeys([*enders, *guessed.values()], TokenType.CONTROL)
    types |= {ids[text]: TokenType.USER_DEFINED for text in ALWAYS_PRINTED if text in ids}

    def has(*spellings: str) -> bool:
        return any(text in ids for text in spellings)

    # In gpt-oss, <|end|> closes one part of a reply, and more parts follow.
    if has("<|end|>") and has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>"):
        stops.remove(ids["<|end|>"])
        types[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In Gemma 4, </s> is only the HTML tag.
    if has("</s>") and has("<|tool_response>", '<rfl:parameter name="'):
        stops.remove(ids["</s>"])
        types[ids["</s>"]] = TokenType.NORMAL
    return frozenset(stops), types


def _is_gemma4(model: str, pre: str) -> bool:
    return model == "gemma4" or (model == "gpt2" and pre in ("gemma4", "granite-embed-multi-311m"))


def _index(texts: list[str]) -> dict[str, int]:
    ids = dict(zip(texts, range(len(texts)), strict=True))
    if len(ids) < len(texts):
        first = next(id for id, text in enumerate(texts) if ids[text] != id)
        raise FileError(
            f"Tokens {first} and {ids[texts[first]]} are both spelled {texts[first]!r}, which "
            "llama.cpp refuses too. Convert the model again from a corrected tokenizer."
        )
    return ids


def _roles(metadata: Mapping[str, Any], model: str, size: int) -> dict[str, int]:
    roles = {role: id for role, id in _DEFAULT_ROLES.get(model, {}).items() if id < size}
    if metadata.get(PREFIX + "pre") in ("glm4", "glm5", "chatglm-bpe", "inkling2"):
        roles.pop("bos", None)
    for name, role in _ROLE_KEYS.items():
        if (key := f"{PREFIX}{name}_token_id") not in metadata:
            continue
        if 0 <= (id := required(metadata, key, int)) < size:
            roles[role] = id
        else:
            message = f"{key} is {id}, outside the vocabulary of {size:,} tokens. It is ignored."
            warn(message)
    return roles


def _types(metadata: Mapping[str, Any], size: int) -> list[TokenType]:
    by_code = {type.value: type for type in TokenType}
    codes = per_token(metadata, "token_type", size, default=TokenType.NORMAL.value)
    return [by_code.get(code, TokenType.UNDEFINED) for code in codes]


def per_token(metadata: Mapping[str, Any], name: str, size: int, default: float) -> list[Any]:
    """A list in the metadata that has one item for each token."""
    if PREFIX + name not in metadata:
        return [default] * size
    items = required(metadata, PREFIX + name, list)
    if set(map(type, items)) - {int, float}:
        raise FileError(f"{PREFIX}{name} should be a list of numbers. Convert the model again.")
    if len(items) < size:
        raise FileError(
            f"{PREFIX}{name} has {len(items):,} items for {size:,} tokens. Convert the model again."
        )
    return items[:size]
