"""Where everything lies in a file, for the byte map."""

import re
from dataclasses import dataclass
from itertools import groupby

from llmlab.gguf.file import Part

FIXED_BYTES = 24  # magic, version and the two counts


@dataclass(frozen=True)
class Region:
    name: str
    kind: str  # "header", "metadata", "padding", or a tensor type
    start: int
    end: int
    inside: tuple["Region", ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start


def regions(part: Part) -> list[Region]:
    """The header, then each layer or lone tensor, with what is inside each."""
    tensors = [
        Region(tensor.name, tensor.type, tensor.offset or 0, (tensor.offset or 0) + tensor.nbytes)
        for tensor in part.tensors.values()
    ]
    layers = groupby(tensors, key=lambda region: _layer_of(region.name))
    return [_header(part), *(_joined(name, tuple(inside)) for name, inside in layers)]


def _header(part: Part) -> Region:
    header = part.header
    edges = [FIXED_BYTES, *header.key_ends]
    inside = [
        Region("magic, version and counts", "header", 0, FIXED_BYTES),
        *(Region(key, "metadata", edges[i], edges[i + 1]) for i, key in enumerate(header.stored)),
        Region("tensor descriptions", "header", edges[-1], header.end),
        Region("padding", "padding", header.end, min(header.data_start, part.size)),
    ]
    return Region("header", "header", 0, inside[-1].end, tuple(r for r in inside if r.size))


def _joined(name: str, inside: tuple[Region, ...]) -> Region:
    largest = max(inside, key=lambda region: region.size)
    return Region(name, largest.kind, inside[0].start, inside[-1].end, inside)


def _layer_of(name: str) -> str:
    """blk.3.ffn_up.weight is in blk.3, and output.weight in output."""
    numbered = re.match(r"\D{1,64}\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.partition(".")[0]
