"""Small models, made on the spot."""

from itertools import pairwise

import numpy as np

import llmlab
from llmlab.gguf import Tensor
from llmlab.tokenizer.bpe import spell

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ w", "o r", "# #", "## #"]
END = 2  # <|im_end|>


def vocabulary(extra=(), **changes):
    """Three control tokens, the 256 bytes, a few merges, then `extra` as (text, type)."""
    entries = [(text, 3) for text in ("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
    entries += [(spell(bytes([byte])), 1) for byte in range(256)]
    entries += [(merge.replace(" ", ""), 1) for merge in MERGES] + list(extra)
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [text for text, _ in entries],
        "token_type": [type for _, type in entries],
        "merges": MERGES,
        "bos_token_id": 0,
        "eos_token_id": END,
    }
    return {f"tokenizer.ggml.{k}": v for k, v in (keys | changes).items() if v is not None}


def llama(extra=(), layers=2, width=64, heads=4, kv_heads=2):
    """The metadata and the arrays of a Llama with seeded weights."""
    metadata = {
        "general.architecture": "llama",
        "general.name": "tiny",
        "llama.block_count": layers,
        "llama.context_length": 2048,
        "llama.embedding_length": width,
        "llama.feed_forward_length": 96,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.chat_template": CHATML,
        **vocabulary(extra),
    }
    size, kv = len(metadata["tokenizer.ggml.tokens"]), width // heads * kv_heads
    shapes = {"token_embd": (size, width), "output_norm": (width,), "output": (size, width)}
    block = {
        "attn_norm": (width,), "attn_q": (width, width), "attn_k": (kv, width),
        "attn_v": (kv, width), "attn_output": (width, width), "ffn_norm": (width,),
        "ffn_gate": (96, width), "ffn_up": (96, width), "ffn_down": (width, 96),
    }  # fmt: skip
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    return metadata, random_arrays({f"{name}.weight": shape for name, shape in shapes.items()})


def random_arrays(shapes):
    """Large enough that attention is sharp, so that a wrong mask or RoPE layout shows."""
    random = np.random.default_rng(0)
    return {
        name: random.normal(1, 0.2, shape)
        if name.endswith("norm.weight")
        else random.normal(0, 1.5 / np.sqrt(shape[-1]), shape)
        for name, shape in shapes.items()
    }


def write(path, metadata, arrays, type="F32"):
    tensors = [Tensor.from_array(n, a, type if a.ndim > 1 else "F32") for n, a in arrays.items()]
    llmlab.gguf.write(path, metadata, tensors, overwrite=True)
    return path


def write_llama(path, type="F32", **options):
    return write(path, *llama(**options), type)


def scripted(path, pieces, end=True):
    """A real model that answers any prompt with these pieces of bytes, one token each.

    Its layer adds nothing, so the next token depends on the last one alone.
    """
    base = vocabulary()["tokenizer.ggml.tokens"]
    extra = [(text, 1) for text in map(spell, pieces) if text not in base]
    metadata, arrays = llama(extra, layers=1)
    ids = [metadata["tokenizer.ggml.tokens"].index(spell(piece)) for piece in pieces]
    arrays = {name: np.full_like(array, array.ndim == 1) for name, array in arrays.items()}
    arrays["token_embd.weight"][:, 0] = 1
    arrays["output.weight"][ids[0], 0] = 5
    for feature, (id, following) in enumerate(pairwise([*ids, END if end else ids[0]]), start=1):
        arrays["token_embd.weight"][id] = np.eye(64)[feature]
        arrays["output.weight"][following, feature] = 5
    return llmlab.load(write(path, metadata, arrays))


def split(file, folder, name="m"):
    tensors = list(file.tensors.values())
    paths = [folder / f"{name}-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for number, path in enumerate(paths):
        keys = {"split.no": np.uint16(number), "split.count": np.uint16(3)}
        keys["split.tensors.count"] = np.int32(len(tensors))
        llmlab.gguf.write(path, ({} if number else dict(file.stored)) | keys, tensors[number::3])
    return paths
