"""The exercises on the model: quantization, attention and the forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.exercises.marking import Hint, exercise, is_number, is_text, is_whole, list_of
from llmlab.gguf import Tensor
from llmlab.interpret.activations import Activations
from llmlab.model import Model
from llmlab.phrases import count
from llmlab.quant import dequantize, quantize


@exercise("a number", is_number)
def bits_of_q8_0(bits: float) -> Hint:
    block_bits = 8 * quantize(np.ones(32), "Q8_0").size
    slips = {
        block_bits / 32: None,
        8: "That is the level alone. Each weight also pays for its share of the scale.",
        8 + 16: "The scale is stored once for all 32 weights.",
        block_bits: "That is the whole block. Share it among its weights.",
        block_bits / 8: "That is the whole block, in bytes.",
    }
    return slips.get(bits, "Add up the bits of one block, and divide by its weights.")


@exercise("an array of 32 finite numbers", list_of(is_number, 32))
def one_outlier(spoilt: Sequence[float], tensor: Tensor) -> Hint:
    block = np.array(spoilt, np.float32)
    changed = int(np.sum(block != tensor.dequantize().ravel()[:32]))
    if changed != 1:
        return f"Change one weight. This has {count(changed, 'weight')} changed."
    if np.abs(block).max() > 8 * np.finfo(np.float16).max.item():
        return "That is so large that its scale does not fit in 16 bits. Far less will do."
    if (left := np.count_nonzero(dequantize(quantize(block, "Q4_0"), "Q4_0"))) != 1:
        return f"{left} weights are still not zero. What sets the size of a step?"
    return None


@exercise("a whole number", is_whole)
def kv_head_of_head_5(kv_head: int, model: Model) -> Hint:
    heads, kv_heads = model.geometry.heads, model.geometry.kv_heads
    if not 0 <= kv_head < kv_heads:
        return f"The KV heads are numbered from 0 to {kv_heads - 1}."
    group = heads // kv_heads
    served = range(kv_head * group, (kv_head + 1) * group)
    return None if 5 in served else f"That one serves query heads {served[0]} to {served[-1]}."


@exercise("a layer and a head, such as (0, 3)", list_of(is_whole, 2))
def previous_token_head(found: Sequence[int], inside: Activations) -> Hint:
    (layer, head), layers = found, inside.layers_with("attention")
    if layer not in layers:
        return f"The layers are numbered from {layers[0]} to {layers[-1]}."
    weights = inside[f"blk.{layer}.attention"]
    if not 0 <= head < len(weights):
        return f"The heads are numbered from 0 to {len(weights) - 1}. The layer comes first."
    share = weights[head].diagonal(-1).mean()
    return None if share > 0.6 else f"That head gives {share:.0%} to the previous token."


@exercise("a list of layers' numbers", list_of(is_whole))
def one_layer_less(
    layers: Sequence[int], forward: Callable[..., Floats], model: Model, text: str
) -> Hint:
    every, ids = range(len(model.geometry.windows)), model.tokenizer.encode(text)
    if not set(layers) <= set(every):
        return f"The layers are numbered from 0 to {every[-1]}."
    if not len(layers) == len(set(layers)) == len(every) - 1:
        return f"List the {len(every) - 1} layers that stay, each once."
    said, wanted = (
        model.tokenizer.decode([logits[-1].argmax()])
        for logits in (forward(ids, layers), model.logits(ids))
    )
    return None if said == wanted else f"Those say {said!r}, and all the layers say {wanted!r}."


@exercise("a list of ids", list_of(is_whole))
def three_more_tokens(longer: Sequence[int], model: Model, text: str) -> Hint:
    ids = model.tokenizer.encode(text)
    if list(longer[: len(ids)]) != ids:
        return "It must start with the prompt's ids."
    if len(longer) != len(ids) + 3:
        return f"That adds {count(len(longer) - len(ids), 'token')}. Add three."
    for step in range(len(ids), len(longer)):
        if longer[step] != model.logits(longer[:step])[-1].argmax():
            return (
                f"New token {step - len(ids) + 1} is not the best. Give forward all the ids so "
                "far, and read its last row."
            )
    return None


@exercise("a function", callable)
def read_state(read: Any) -> Hint:
    keys, values = np.eye(3), np.arange(6.0).reshape(3, 2)
    found = np.asarray(read(keys.T @ values, keys[1]), object)
    if found.shape != (2,):
        return f"The state is [key features, value features], so a value has 2 numbers, not {found.shape}."
    return None if np.allclose(found.astype(float), values[1]) else "Multiply the key by the state."


@exercise("llama-server's flags, as text", is_text)
def closer_checkpoints(flags: str, model: Model, first: Any, second: Any) -> Hint:
    use = model.forecast(first, second, server=flags)
    if use.rollback and (use.reused or 0) < use.rollback.matched - 300:
        return f"It reuses {use.reused:,} of the {use.rollback.matched:,} tokens that match."
    return None if use.reused else "It reuses nothing."
