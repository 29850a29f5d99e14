"""A file's facts, metadata and tensors as rows of text, for the terminal and the notebook alike."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmlab.gguf import GGUFFile, Tensor
from llmlab.gguf.values import type_name
from llmlab.models.overview import Overview
from llmlab.phrases import printable
from llmlab.views import words
from llmlab.views.search import as_text, item_texts, matches

Facts = list[tuple[str, object]]
BRIEF = 70  # characters of a value
ITEMS = 5
NOT_LISTED = "not listed, because a checkpoint's weights are not opened until they are used"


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
    """The keys that have `search` in their row or their value, in any case. It looks in lists too."""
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
    """A checkpoint's tensors are left out, because listing them would convert them."""
    tensors = file.tensors.values() if file.parts else ()
    return [
        t for t in tensors if _has(search, f"{t.name} {t.type}", shape(t), words.size(t.nbytes))
    ]


def _has(search: str, *texts: str) -> bool:
    return any(search.lower() in text.lower() for text in texts)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Columns for a terminal, one line to a row."""
    cells = [[printable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def sparkline(values: Sequence[float], width: int = 50) -> str:
    """A curve from zero up, in one line of text."""
    step, top = -(-len(values) // width), max(values) or 1
    return "".join("▁▂▃▄▅▆▇█"[round(7 * value / top)] for value in values[::step])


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
    return (
        f"{hedge}{_mib(size.total)} for {facts.n_ctx:,} positions in {facts.cache_type} ({parts})"
    )


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.{0 if nbytes % 2**20 == 0 else 2}f} MiB"
