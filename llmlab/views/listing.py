"""A file's facts, metadata and tensors as rows of text, and searching them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from llmlab.gguf import GGUFFile, Tensor
from llmlab.gguf.values import type_name
from llmlab.models.overview import Overview
from llmlab.phrases import printable
from llmlab.tokenizer.bpe import unspell
from llmlab.tokenizer.pretokenizers import CHARACTER_LEVEL
from llmlab.tokenizer.token import SPECIAL, TokenType
from llmlab.tokenizer.vocabulary import PREFIX
from llmlab.views import words

TOKENS, MERGES = PREFIX + "tokens", PREFIX + "merges"
STAND_INS = "ĠĊ▁"  # for a space or a newline
BRIEF = 70  # characters of a value
ITEMS = 5
NOT_LISTED = "not listed, because a checkpoint's weights are not opened until they are used"
Facts = list[tuple[str, object]]
_texts: WeakKeyDictionary[GGUFFile, dict[str, list[str]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class KeyRow:
    index: int
    key: str
    type: str
    brief: str


def overview_facts(facts: Overview) -> Facts:
    bits = facts.bits_per_weight
    tokenizer = f"tokenizer {facts.tokenizer}, pre-tokenizer {facts.pretokenizer or 'not named'}"
    rows = {
        "Architecture": facts.architecture,
        "Parameters": facts.parameters and f"{facts.parameters:,}",
        "Size": _size(facts),
        "Bits a weight": bits and f"{bits:.2f}",
        "Tensors": ", ".join(f"{number} {type}" for type, number in facts.tensor_types.items())
        or ("none: it has no weights" if facts.shards else NOT_LISTED),
        "Adapters": ", ".join(facts.adapters),
        "Layers": facts.layers,
        "Width": facts.width,
        "Trained length": facts.trained_length,
        "Vocabulary": facts.vocabulary_size and f"{facts.vocabulary_size:,} tokens ({tokenizer})",
        "Chat template": "yes" if facts.has_template else "none",
        "KV cache": _cache(facts),
    }
    return [(name, value) for name, value in rows.items() if value]


def tensor_facts(tensor: Tensor) -> Facts:
    return [("Type", tensor.type), ("Shape", shape(tensor)), ("Size", words.size(tensor.nbytes))]


def shape(tensor: Tensor) -> str:
    return " × ".join(map(str, tensor.shape))


def key_rows(file: GGUFFile, search: str = "") -> Iterator[KeyRow]:
    """The rows of the keys whose name, type, value or list items contain `search`, ignoring case."""
    for index, (key, value) in enumerate(file.metadata.items()):
        row = KeyRow(index, key, type_name(file.stored[key]), _brief(value))
        is_list = isinstance(value, list)
        if _has(search, key) or (not is_list and _has(search, row.brief, str(value))):
            yield row
        elif is_list and (found := matches(file, key, search)):
            texts = item_texts(file, key) if isinstance(value[0], str) else value
            first = ", ".join(f"[{i}] {_brief(texts[i])}" for i in found[:ITEMS])
            more = f" and {len(found) - ITEMS:,} more" if len(found) > ITEMS else ""
            yield replace(row, brief=first + more)
        elif _has(search, row.type) or (search.isascii() and _has(search, row.brief)):
            yield row


def tensor_rows(file: GGUFFile, search: str = "") -> list[Tensor]:
    """The tensors that match `search`. A checkpoint gives none, since listing would convert them."""
    tensors = file.tensors.values() if file.parts else ()
    return [
        t for t in tensors if _has(search, f"{t.name} {t.type}", shape(t), words.size(t.nbytes))
    ]


def _has(search: str, *texts: str) -> bool:
    return any(search.lower() in text.lower() for text in texts)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned columns of text, for a terminal."""
    cells = [[printable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def sparkline(values: Sequence[float], width: int = 50) -> str:
    """A curve from zero up, in one line of text."""
    step, top = -(-len(values) // width), max(values) or 1
    return "".join("▁▂▃▄▅▆▇█"[round(7 * value / top)] for value in values[::step])


def as_text(value: Any) -> str:
    """A value as text. A float gets seven digits, which is all that float32 holds."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _brief(value: Any) -> str:
    if isinstance(value, list):
        text = f"[{', '.join(map(_brief, value[:ITEMS]))}{', …' if len(value) > ITEMS else ''}]"
    elif isinstance(value, float):
        text = as_text(value)
    else:
        text = json.dumps(value[:BRIEF] if isinstance(value, str) else value, ensure_ascii=False)
    return text if len(text) <= BRIEF else text[: BRIEF - 1] + "…"


def _size(facts: Overview) -> str:
    if not facts.shards:
        return ""
    shards = f" in {facts.shards} files" if facts.shards > 1 else ""
    missing = (
        f". INCOMPLETE: {facts.missing_bytes:,} bytes are missing" if facts.missing_bytes else ""
    )
    return words.size(facts.file_bytes) + shards + missing


def _cache(facts: Overview) -> str:
    if (size := facts.kv_size) is None:
        return ""
    hedge = "at most " if size.upper_bound else "" if facts.shards else "about "
    parts = f"K {_mib(size.keys)}, V {_mib(size.values)}"
    parts += f", state {_mib(size.state)}" * bool(size.state)
    parts += f"; each checkpoint up to {_mib(size.checkpoint)} more" * bool(size.checkpoint)
    return (
        f"{hedge}{_mib(size.total)} for {facts.n_ctx:,} positions in {facts.cache_type} ({parts})"
    )


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.{0 if nbytes % 2**20 == 0 else 2}f} MiB"


def matches(file: GGUFFile, key: str, search: str) -> list[int]:
    """The indices of a list's items that contain `search`, closest first.

    Tokens are searched by what they print, and failing that by their stored spelling.
    """
    found = _find(item_texts(file, key), search)
    # But not for a lone letter: in a byte-level vocabulary, é is the spelling of the byte 0xE9.
    if not found and key in (TOKENS, MERGES) and (len(search) > 1 or search in STAND_INS):
        return _find(list(map(str, file.metadata[key])), search)
    return found


def item_texts(file: GGUFFile, key: str) -> list[str]:
    """A list's items as text. The bytes of a partial character become surrogate escapes."""
    texts, items = _texts.setdefault(file, {}), file.metadata[key]
    if key not in texts:
        is_spelled = key in (TOKENS, MERGES) and all(isinstance(item, str) for item in items)
        texts[key] = _printed(file, key) if is_spelled else list(map(as_text, items))
    return texts[key]


def _find(texts: Sequence[str], search: str) -> list[int]:
    has = re.compile(re.escape(search), re.IGNORECASE).search
    found = [index for index, text in enumerate(texts) if has(text)] if search else []
    return sorted(found, key=lambda index: (len(texts[index]), search not in texts[index]))


def _printed(file: GGUFFile, key: str) -> list[str]:
    """The text that each token or merge prints. It needs only the metadata, not a working tokenizer."""
    metadata, spellings = file.metadata, file.metadata[key]
    model, pre = (str(metadata.get(PREFIX + name)) for name in ("model", "pre"))
    if model == "gpt2" and pre not in CHARACTER_LEVEL:
        texts = [unspell(each).decode("utf-8", "surrogateescape") for each in spellings]
    else:
        texts = [each.replace("▁", " ") for each in spellings]
    types = metadata.get(PREFIX + "token_type") if key == TOKENS else None
    for id, type in enumerate(types[: len(texts)] if isinstance(types, list) else ()):
        if type in tuple(SPECIAL):
            texts[id] = spellings[id]
        elif type == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", spellings[id]):
            texts[id] = bytes.fromhex(spellings[id][3:5]).decode("utf-8", "surrogateescape")
    return texts
