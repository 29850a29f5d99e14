"""The bytes that a model's cache takes, from its header."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.cache.memory import own_caches, states, window_cells, window_of
from llmlab.cache.server_flags import ServerFlags
from llmlab.checks import check_count, check_names
from llmlab.habits import SIZES_ONLY
from llmlab.models import FAMILIES
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.memory import has_unknown_window, layer_memory
from llmlab.quant.table import find_format

LLAMA_CPP_CACHE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")
_SIZES_ONLY_NOTE = (
    "Only the sizes in config.json were read, so every layer is counted as plain attention."
)


@dataclass(frozen=True)
class KVSize:
    """The bytes that a cache takes."""

    keys: int
    values: int
    upper_bound: bool  # the header does not say which layers keep less, so an engine may need less
    state: int = 0  # of the recurrent layers
    checkpoint: int = 0  # the most that one takes
    checkpoints: int = 0  # the most that all take, at the server's limit on their number
    notes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def total(self) -> int:
        """What is allocated at the start. Checkpoints come on top, as prompts are read."""
        return self.keys + self.values + self.state

    @property
    def peak(self) -> int:
        return self.total + self.checkpoints


def is_described(hp: Hyperparameters) -> bool:
    """Whether we know that the header tells of every windowed or recurrent layer."""
    return hp.architecture in FAMILIES and SIZES_ONLY not in hp.metadata


def kv_size(
    metadata: Mapping[str, Any], n_ctx: int, type: str, server: str | None = None
) -> KVSize:
    """For one slot of just `n_ctx` tokens, or for all that llama-server allocates under these flags."""
    check_count("n_ctx", n_ctx, low=1)
    hp = Hyperparameters(metadata)
    memory, flags = layer_memory(hp), ServerFlags.parse("-np 1" if server is None else server)
    flags, window = replace(flags, n_ctx=flags.n_ctx or int(n_ctx)), window_of(memory)
    cells, in_window = flags.cells(flags.n_ctx), flags.window_cells(window, flags.n_ctx)
    if server is None:
        cells, in_window = int(n_ctx), min(int(n_ctx), window_cells(window))
    types = [str(each or type).upper() for each in (flags.key_type, flags.value_type)]
    check_names("cache type", types, LLAMA_CPP_CACHE_TYPES)

    # Every attention layer keeps one key and one value for each of its KV heads at each position.
    keys = values = checkpoint = 0
    for layer in own_caches(memory).values():
        numbers = layer.kv_heads * (in_window if layer.window else cells)
        of_keys = find_format(types[0]).row_bytes(numbers * layer.key_dim)
        of_values = find_format(types[1]).row_bytes(numbers * layer.value_dim)
        keys, values = keys + of_keys, values + of_values
        checkpoint += (of_keys + of_values) * bool(layer.window)
    checkpoint += (
        12 * in_window * bool(window)
    )  # llama.cpp saves each cell's position and sequence too
    state = sum(layer.nbytes for layer in states(memory).values())
    checkpoint = checkpoint + state if state or not flags.swa_full else 0
    return KVSize(
        keys * flags.caches,
        values * flags.caches,
        upper_bound=not is_described(hp) and has_unknown_window(hp),
        state=state * flags.n_parallel,
        checkpoint=checkpoint,
        checkpoints=checkpoint * max(flags.checkpoints, 0) * flags.n_parallel,
        notes=flags.notes + (_SIZES_ONLY_NOTE,) * (SIZES_ONLY in metadata),
    )
