"""A Llama, from a GGUF file to text. Start reading here.

    python -m llmlab.reference MODEL.gguf "The capital of France is"

The rest of llmlab is this file with more families, more speed, and a record of every step. The
functions come in the order in which a token meets them. Tensors keep the names that GGUF gives them.
"""

import codecs
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from llmlab import gguf
from llmlab.tokenizer.tokenizer import Tokenizer

Floats = NDArray[np.float32]
Weights = dict[str, Floats]
KVCache = dict[int, tuple[Floats, Floats]]  # by layer: keys and values, [kv_heads, past, head_dim]


@dataclass
class Llama:
    """The weights, and the few hyperparameters that their shapes do not tell."""

    weights: Weights  # those outside the layers
    layers: list[Weights]
    head_dim: int
    epsilon: float
    frequencies: Floats  # [head_dim / 2]: each pair's RoPE angle for one position
    tokenizer: Tokenizer


def load(path: str) -> Llama:
    """Read a file, and decode all of its weights to float32. That takes 4 bytes for each."""
    file = gguf.read(path)
    check_is_plain_llama(file)
    keys = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    weights = {name.removesuffix(".weight"): t.dequantize() for name, t in file.tensors.items()}
    layers = [
        {name.split(".")[2]: w for name, w in weights.items() if name.startswith(f"blk.{n}.")}
        for n in range(keys["block_count"])
    ]
    head_dim = len(layers[0]["attn_q"]) // keys["attention.head_count"]
    frequencies = keys.get("rope.freq_base", 10_000.0) ** -(np.arange(0, head_dim, 2) / head_dim)
    frequencies /= weights.get("rope_freqs", 1)  # Llama 3 slows some pairs, to reach further
    epsilon = keys["attention.layer_norm_rms_epsilon"]
    return Llama(weights, layers, head_dim, epsilon, frequencies, Tokenizer(file.metadata))


def forward(model: Llama, ids: list[int], cache: KVCache) -> Floats:
    """Run `ids` after the tokens that the cache holds. Gives logits for the next token."""
    past = cache[0][0].shape[1] if cache else 0
    angles = np.outer(np.arange(past, past + len(ids)), model.frequencies)  # [tokens, head_dim / 2]

    x = model.weights["token_embd"][ids]  # [tokens, n_embd]: the residual stream
    for n, layer in enumerate(model.layers):
        # Each half of a layer reads the stream, and adds its result to it.
        x = x + attention(rms_norm(x, layer["attn_norm"], model.epsilon), layer, angles, cache, n)
        x = x + feed_forward(rms_norm(x, layer["ffn_norm"], model.epsilon), layer)

    last = rms_norm(x[-1], model.weights["output_norm"], model.epsilon)  # [n_embd]
    # A small model often scores tokens with the same matrix that embeds them.
    return model.weights.get("output", model.weights["token_embd"]) @ last  # [vocabulary]


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    """Scale each token's vector to a fixed length, then each feature by its learnt gain."""
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + epsilon) * gain


def attention(x: Floats, layer: Weights, angles: Floats, cache: KVCache, n: int) -> Floats:
    """Each token takes a weighted mean of the values of itself and the tokens before it."""
    tokens, head_dim = len(x), 2 * angles.shape[1]
    q, k, v = (  # each is [heads, tokens, head_dim]
        (x @ layer[name].T).reshape(tokens, -1, head_dim).swapaxes(0, 1)
        for name in ("attn_q", "attn_k", "attn_v")
    )
    q, k = rope(q, angles), rope(k, angles)

    # The KV cache: an earlier token's key and value never change, so they are computed only once.
    if n in cache:
        k = np.concatenate([cache[n][0], k], axis=1)  # [kv_heads, past + tokens, head_dim]
        v = np.concatenate([cache[n][1], v], axis=1)
    cache[n] = k, v

    # Grouped-query attention: several query heads share each key and value head.
    k, v = (np.repeat(each, len(q) // len(each), axis=0) for each in (k, v))
    scores = q @ k.swapaxes(1, 2) / head_dim**0.5  # [heads, tokens, past + tokens]
    past = k.shape[1] - tokens
    is_visible = np.tri(tokens, past + tokens, past, dtype=bool)  # the causal mask
    mixed = softmax(np.where(is_visible, scores, -np.inf)) @ v  # [heads, tokens, head_dim]
    return mixed.swapaxes(0, 1).reshape(tokens, -1) @ layer["attn_output"].T  # [tokens, n_embd]


def rope(x: Floats, angles: Floats) -> Floats:
    """Rotary position embedding: turn each pair of features by an angle that grows with position.

    The product of a query and a key then depends only on how far apart their tokens are.
    """
    cos, sin = np.cos(angles), np.sin(angles)  # [tokens, head_dim / 2]
    even, odd = x[..., 0::2], x[..., 1::2]
    turned = np.empty_like(x)
    turned[..., 0::2] = even * cos - odd * sin
    turned[..., 1::2] = even * sin + odd * cos
    return turned


def softmax(scores: Floats) -> Floats:
    """Turn scores into probabilities. Taking the largest off first keeps exp from overflowing."""
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def feed_forward(x: Floats, layer: Weights) -> Floats:
    """SwiGLU. Each token goes through it alone: one wide projection gates another."""
    gate, up = x @ layer["ffn_gate"].T, x @ layer["ffn_up"].T  # [tokens, n_ff]
    sigmoid = (1 + np.tanh(gate / 2)) / 2  # the same as 1 / (1 + exp(-gate)), and cannot overflow
    return (gate * sigmoid * up) @ layer["ffn_down"].T  # [tokens, n_embd]


def sample(logits: Floats, temperature: float, top_k: int, rng: np.random.Generator) -> int:
    """Draw one of the `top_k` best tokens. A low temperature favours the best, and 0 always takes it."""
    if temperature == 0:
        return int(logits.argmax())
    best = np.argsort(-logits)[:top_k]
    return int(rng.choice(best, p=softmax(logits[best] / temperature)))


def generate(
    model: Llama,
    prompt: str,
    max_tokens: int = 64,
    temperature: float = 0,
    top_k: int = 40,
    seed: int | None = None,
) -> Iterator[str]:
    """The text that follows `prompt`, a token at a time."""
    rng, cache = np.random.default_rng(seed), KVCache()
    text = codecs.getincrementaldecoder("utf-8")("replace")  # a token may hold part of a character
    if not (ids := model.tokenizer.encode(prompt)):
        raise ValueError("The prompt is empty. The model needs at least one token to go on from.")
    for _ in range(max_tokens):
        # The first pass is the prefill, of the whole prompt. Each later one decodes a single token.
        id = sample(forward(model, ids, cache), temperature, top_k, rng)
        if id in model.tokenizer.stop_ids:
            break
        yield text.decode(model.tokenizer.tokens([id])[0].printed)
        ids = [id]
    yield text.decode(b"", final=True)


def check_is_plain_llama(file: gguf.GGUFFile) -> None:
    """Refuse a model that needs more than this file does, since it would give wrong text."""
    known = "token_embd output output_norm rope_freqs attn_norm attn_q attn_k attn_v attn_output "
    known += "ffn_norm ffn_gate ffn_up ffn_down"
    endings = tuple(f".{name}.weight" for name in known.split())
    keys = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    if keys.get("general.architecture") != "llama" or "blk.0.attn_q.weight" not in file.tensors:
        raise ValueError("This is not a Llama. `llmlab run` runs other families.")
    head_dim = file.tensors["blk.0.attn_q.weight"].shape[0] // keys["attention.head_count"]
    usual = {"rope.dimension_count": head_dim, "attention.value_length": head_dim}
    usual |= dict.fromkeys(
        ["rope.scaling.factor", "rope.scaling.attn_factor", "rope.scale_linear"], 1
    )
    extras = [name for name in file.tensors if not f".{name}".endswith(endings)]
    extras += [key for key, value in usual.items() if keys.get(key, value) != value]
    if extras:
        raise ValueError(f"This Llama has {extras[0]}, which only `llmlab run` applies.")


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        sys.exit('Usage: python -m llmlab.reference MODEL.gguf "PROMPT"')
    written = ""
    try:
        for text in generate(load(arguments[0]), arguments[1]):
            written += text
            # A model's text must not be able to command the terminal.
            print("".join(c for c in text if c.isprintable() or c.isspace()), end="", flush=True)
    except Exception as error:  # llmlab's own errors say what is wrong with a file in one sentence
        sys.exit(f"error: {error}")
    print()
    if not written:
        print("The model stopped at once. Give it a text to continue.", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
