"""What each layer of a model remembers, read from the header. It works even if llmlab cannot run it."""

from dataclasses import replace

from llmlab.cache.memory import KVMemory, Memory, StateMemory
from llmlab.errors import FileError, UnsupportedError
from llmlab.models.hyperparameters import Hyperparameters

# The architectures in which llama.cpp applies a sliding window. Unless the file lists the layers,
# every nth has none, and 0 is for a window in all of them.
WINDOW_PERIODS = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6, "gpt-oss": 2, "olmo2": 4, "lfm2": 0,
    "cohere2": 4, "afmoe": 4, "plamo3": 8,
}  # fmt: skip
_DELTA_RULE = ("qwen3next", "qwen35", "qwen35moe")


def layer_memory(hp: Hyperparameters) -> list[Memory]:
    """One entry for each layer. If layers have both kinds, as in Falcon-H1, the states follow those."""
    heads, state = hp.per_layer("attention.head_count", default=0), _state(hp)
    if not any(heads) or "wkv.head_size" in hp:
        if not state:
            raise UnsupportedError(
                "This file describes no attention layers, so it has no KV cache."
            )
        return [state] * hp.n_layer

    kv_heads, windows = hp.per_layer("attention.head_count_kv", heads), _windows(hp)
    n_ff = hp.numbers("feed_forward_length") if hp.architecture.startswith("nemotron_h") else None
    memory: list[Memory] = []
    for layer, is_recurrent in enumerate(_recurrent_layers(hp)):
        if n_ff and any(n_ff[layer : layer + 1]):  # each of Nemotron-H's layers has only one part
            memory.append(None)
        elif is_recurrent or not kv_heads[layer]:
            memory.append(state)
        else:
            memory.append(_attention(hp, kv_heads[layer], windows[layer]))
    if state and state not in memory and hp.architecture == "falcon-h1":
        memory += [state] * hp.n_layer
    return _with_sharing(hp, memory)


def has_unknown_window(hp: Hyperparameters) -> bool:
    """Whether the file names a window, and does not say which layers have it."""
    return bool(hp.count("attention.sliding_window")) and not any(_windows(hp))


def _attention(hp: Hyperparameters, kv_heads: int, window: int | None) -> KVMemory:
    usual = max(1, hp.n_embd // hp.n_head)
    key_dim, value_dim = (hp.size(f"attention.{kind}_length", usual) for kind in ("key", "value"))
    if window:  # Gemma 4's windowed layers have smaller heads
        key_dim = hp.size("attention.key_length_swa", key_dim)
        value_dim = hp.size("attention.value_length_swa", value_dim)
    return KVMemory(kv_heads, key_dim, 0 if "attention.key_length_mla" in hp else value_dim, window)


def _windows(hp: Hyperparameters) -> list[int | None]:
    """Each layer's sliding window."""
    name, period = "attention.sliding_window_pattern", WINDOW_PERIODS.get(hp.architecture)
    slides = hp.numbers(name)
    if period is None and (slides is None or hp.architecture in ("llama", "phi3")):
        return [None] * hp.n_layer
    if slides is None:
        period = hp.count(name, period or 0)
        slides = [not period or (layer + 1) % period for layer in range(hp.n_layer)]
    window = hp.count("attention.sliding_window", 4096 if hp.architecture == "gemma2" else 0)
    return [window if window and any(slides[n : n + 1]) else None for n in range(hp.n_layer)]


def _recurrent_layers(hp: Hyperparameters) -> list[bool]:
    """Qwen's hybrids say which layers are recurrent. The others give those layers no KV heads."""
    if (listed := hp.numbers("attention.recurrent_layers")) is not None:
        return [any(listed[layer : layer + 1]) for layer in range(hp.n_layer)]
    every = hp.size("full_attention_interval", 4 if hp.architecture in _DELTA_RULE else 1)
    return [(layer + 1) % every != 0 for layer in range(hp.n_layer)]


def _state(hp: Hyperparameters) -> StateMemory | None:
    """The state of the model's recurrent layers, if it has any."""
    if "shortconv.l_cache" in hp:
        return StateMemory((hp.size("shortconv.l_cache") - 1, hp.n_embd))
    if "wkv.head_size" in hp:  # RWKV
        size = hp.size("wkv.head_size")
        return StateMemory(
            (hp.size("token_shift_count", 2), hp.n_embd), (hp.n_embd // size, size, size)
        )
    if "kda.head_dim" in hp:  # Kimi Linear
        size, width = hp.size("kda.head_dim"), hp.size("ssm.conv_kernel", 4)
        return StateMemory((width - 1, 3 * hp.n_head * size), (hp.n_head, size, size))
    if "ssm.state_size" not in hp:
        return None
    inner, size, groups = (
        hp.size("ssm.inner_size"),
        hp.size("ssm.state_size"),
        hp.count("ssm.group_count"),
    )
    heads = hp.size("ssm.time_step_rank") if groups else inner  # the first Mamba has no heads
    if inner % heads or heads % (groups or 1):
        raise FileError(
            f"The model's state of {inner} cannot have {heads} heads in {groups} groups."
        )
    recent = (hp.size("ssm.conv_kernel") - 1, inner + 2 * groups * size)
    return StateMemory(recent, (heads, size, inner // heads))


def _with_sharing(hp: Hyperparameters, memory: list[Memory]) -> list[Memory]:
    """Gemma's last layers read the last cache before them: a windowed one, or a whole one."""
    own = hp.n_layer - hp.count("attention.shared_kv_layers")
    for layer in range(max(own, 0), hp.n_layer):
        if isinstance(mine := memory[layer], KVMemory):
            source = own - (2 if mine.window else 1)
            if source < 0 or memory[source] != mine:
                raise FileError(
                    f"With this attention.shared_kv_layers, layer {layer} has no cache to read."
                )
            memory[layer] = replace(mine, source=source)
    return memory
