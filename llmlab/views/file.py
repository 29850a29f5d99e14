"""A model file: its facts, a map of its bytes, its metadata and its tensors."""

import json

from markupsafe import Markup

from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Region, regions
from llmlab.models.overview import Overview, overview
from llmlab.views import listing
from llmlab.views.listing import as_text, item_texts, matches
from llmlab.views.page import Page, fill, page

MOST_ROWS = 300
MOST_REGIONS = 600
MOST_CHARACTERS = 20_000


def file_view(file: GGUFFile) -> Markup:
    return overview_view(overview(file)) + byte_map(file) + contents_view(file, most=40)


def overview_view(facts: Overview) -> Markup:
    return fill("facts", title=facts.name, facts=listing.overview_facts(facts))


def file_regions(file: GGUFFile) -> list[Region]:
    return [region for part in file.parts for region in regions(part)][:MOST_REGIONS]


def byte_map(file: GGUFFile, picked: int = 0, inner: int | None = None) -> Markup:
    """A map of the file's bytes, and under it a map of the region `picked`."""
    whole = file_regions(file)
    if not whole:
        return Markup()
    inside = whole[picked].inside[:MOST_REGIONS]
    kinds = dict.fromkeys(["metadata", *(tensor.type for tensor in file.tensors.values())])
    hues = {kind: f"hue{number % 6}" for number, kind in enumerate(kinds, start=-1)}
    return fill(
        "byte_map", whole=whole, picked=picked, inside=inside, inner=inner, hues=hues, label=_label
    )


def contents_view(
    file: GGUFFile, search: str = "", opened: str | None = None, most: int = MOST_ROWS
) -> Markup:
    """The keys and tensors that match `search`, with the value of the key `opened` in full."""
    keys = list(listing.key_rows(file, search))
    value, at = _in_full(file, opened, search) if opened else ("", None)
    return fill(
        "contents",
        keys=keys,
        place=next((i for i, row in enumerate(keys) if row.key == opened), None),
        tensors=listing.tensor_rows(file, search),
        lists_tensors=bool(file.parts),
        shape=listing.shape,
        most=most,
        opened=opened,
        value=value,
        value_page=at,
    )


def _label(region: Region, share: float) -> str:
    """As much of the name as there is room for: blk.3 may be just 3, and blk.3.attn_q.weight attn_q."""
    words = [word for word in region.name[:200].split(".") if word != "weight"]
    return next((w for w in (".".join(words), *words[-1:]) if share > 0.009 * len(w)), "")


def _in_full(file: GGUFFile, key: str, search: str) -> tuple[str, Page]:
    value = file.metadata[key]
    number = list(file.metadata).index(key)  # so that each key keeps its own page
    if not isinstance(value, list):
        at = page(f"text{number}", len(text := as_text(value)), MOST_CHARACTERS)
        return text[at.items.start : at.items.stop], at
    found, texts = matches(file, key, search) or range(len(value)), item_texts(file, key)
    at = page(f"items{number}", len(found), MOST_ROWS)
    return "\n".join(_item(found[i], value[found[i]], texts[found[i]]) for i in at.items), at


def _item(index: int, stored: object, text: str) -> str:
    if not isinstance(stored, str):
        return f"{index:>7}  {text:.200}"
    spelled, printed = (json.dumps(each[:200], ensure_ascii=False) for each in (stored, text))
    return f"{index:>7}  {spelled}" + f"  prints {printed}" * (stored != text)
