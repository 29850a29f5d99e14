"""What the model computes on its way from a prompt to the logits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_count, check_memory, check_names, one_or_many, some_of
from llmlab.engine.lens import LogitLens, logit_lens
from llmlab.engine.passes import in_batches
from llmlab.engine.prompt import Prompt
from llmlab.errors import InputError, MissingKeyError
from llmlab.transformer.config import Config

if TYPE_CHECKING:
    from llmlab.engine.model import Model

KINDS = ("residual", "q", "k", "v", "attention", "experts")


@dataclass(frozen=True, eq=False)
class Activations(Mapping[str, Floats]):
    """Arrays by name: "embedding", and for each layer that was kept, "blk.3.attention" and so on."""

    prompt: Prompt
    arrays: Mapping[str, Floats] = field(repr=False)
    model: "Model" = field(repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping would compare the arrays

    def __getitem__(self, name: str) -> Floats:
        if name not in self.arrays:
            kinds = [kind for kind in KINDS if self.layers_with(kind)]
            layers = some_of([str(n) for n in self.layers_with(kinds[0])], 40)
            raise MissingKeyError(
                f"There is no {name!r}. Write blk.LAYER.KIND, with {', '.join(kinds)} in layers {layers}."
            )
        return self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def layers_with(self, kind: str) -> list[int]:
        """The layers for which this kind of array was kept."""
        return [int(name.split(".")[1]) for name in self if name.endswith(f".{kind}")]

    def logit_lens(self, positions: Iterable[int] | None = None) -> LogitLens:
        """What each layer that was kept would predict, at `positions`: by default, the last 16."""
        streams = {n: self[f"blk.{n}.residual"] for n in self.layers_with("residual")}
        if not streams:
            raise InputError('The logit lens needs the residual stream. Add "residual" to kinds.')
        length = len(self.prompt.tokens)
        chosen = (
            range(length)[-16:] if positions is None else indices("positions", positions, length)
        )
        return logit_lens(self.model, self.prompt, streams, list(chosen))


def record(
    model: "Model",
    prompt: Prompt,
    layers: int | Iterable[int] | None,
    kinds: str | Iterable[str] | None,
    n_ctx: int | None,
) -> Activations:
    decoder, length = model.decoder, len(prompt.tokens)
    count = decoder.config.layers
    layers = range(count) if layers is None else indices("layers", layers, count)
    kinds = KINDS if kinds is None else one_or_many(kinds)
    check_names("kind of activation", kinds, KINDS)
    _check_memory(decoder.config, length, len(layers), kinds)
    wanted = {"embedding", *(f"blk.{layer}.{kind}" for layer in layers for kind in kinds)}
    arrays: dict[str, Floats] = {}
    filled = dict.fromkeys(wanted, 0)

    def keep(name: str, part: Floats) -> None:  # each batch adds its own rows
        if name not in wanted:
            return
        is_weights, start = name.endswith(".attention"), filled[name]
        filled[name] = end = start + part.shape[1 if is_weights else 0]
        if name not in arrays:
            shape = (len(part), length, length) if is_weights else (length, *part.shape[1:])
            arrays[name] = np.zeros(shape, np.float32)
        arrays[name][np.s_[:, start:end, :end] if is_weights else np.s_[start:end]] = part

    for _ in in_batches(
        model, prompt.ids, length, keep, layers if "attention" in kinds else (), n_ctx
    ):
        pass
    if len(arrays) == 1:
        raise InputError(
            f"These layers have nothing of the kinds {kinds}. Only some models have experts."
        )
    return Activations(prompt, arrays, model)


def indices(name: str, given: int | Iterable[int], count: int) -> list[int]:
    """One index or several, in order. Negative ones count from the end."""
    listed = one_or_many(given)
    if not listed:
        raise InputError(f"{name} is empty. Give at least one.")
    for index in listed:
        check_count(f"Each of {name}", index, low=-count, high=count - 1)
    return sorted({int(index) % count for index in listed})


def _check_memory(config: Config, tokens: int, layers: int, kinds: Iterable[str]) -> None:
    widths = {
        "residual": config.width,
        "q": config.heads * config.key_width,
        "k": config.kv_heads * config.key_width,
        "v": config.kv_heads * config.value_width,
        "attention": config.heads * tokens,
    }
    needed = 4 * layers * tokens * sum(widths.get(kind, 0) for kind in kinds)
    check_memory("These activations", needed, "Ask for fewer layers or kinds.")
