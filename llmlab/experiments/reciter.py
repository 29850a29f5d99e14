"""`llmlab.reciter`: a made-up model that writes a given script, to stage any reply without a real one.

It is a GPT-2 whose token embeddings and only block are zero, so its output depends on the position
alone. Each token gets a random code of signs, and those codes are the output matrix. The embedding
of position p is the code of the token that should come at p + 1, so that token scores highest.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_count, check_text, check_type
from llmlab.errors import InputError, gathering_warnings
from llmlab.gguf import GGUFFile, Tensor
from llmlab.gguf.values import to_stored
from llmlab.model import Model
from llmlab.parsing.format import TAG
from llmlab.prompts.cache_use import prompt_of
from llmlab.templates.loading import TemplateLike, find_template
from llmlab.templates.probe import is_in_capitals, is_unmistakable
from llmlab.templates.template import Template
from llmlab.tokenizer.bpe import spell
from llmlab.tokenizer.token import TokenType

WIDTH = 64
SPARE = 256  # positions after the last reply
_SCRIPT = "a list of (request, reply) pairs"


def reciter(template: TemplateLike, script: Iterable[tuple[Any, str]], n_ctx: int = 0) -> Model:
    """A model with this chat template that answers each request of `script` with its reply.

    A request is a list of messages, a request's body, or a prompt. A reply is raw text, and is
    followed by the end of the turn. `model.file.save(path)` writes a GGUF that llama.cpp runs too.
    """
    check_type("script", script, list | tuple, _SCRIPT)
    check_count("n_ctx", n_ctx)
    metadata = byte_vocabulary(find_template(template))
    header = Model(made_up_file(metadata, {}))
    wanted: dict[int, int] = {}  # the token that follows each position
    for number, turn in enumerate(script):
        if not isinstance(turn, list | tuple) or len(turn) != 2:
            raise InputError(f"script must be {_SCRIPT}.")
        start, ids = _turn(header, *turn)
        for position, id in enumerate(ids, start):
            if wanted.setdefault(position, id) != id:
                raise InputError(
                    f"script[{number}] needs positions that an earlier reply has. A reciter tells "
                    "requests apart by their length alone, so make one longer, or use two reciters."
                )
    length = max(max(wanted, default=0) + SPARE, n_ctx)
    end = metadata["tokenizer.ggml.eot_token_id"]
    arrays = _weights(len(header.tokenizer), [wanted.get(p, end) for p in range(length)])
    sizes = {"block_count": 1, "context_length": length, "attention.head_count": 2}
    sizes |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
    metadata |= {f"gpt2.{key}": size for key, size in sizes.items()}
    return Model(
        made_up_file(metadata | {"gpt2.attention.layer_norm_epsilon": 1e-5}, arrays), "numpy"
    )


def _turn(header: Model, request: Any, reply: str) -> tuple[int, list[int]]:
    """The position of the prompt's last token, and the ids to write from there on."""
    check_text("A reply in script", reply)
    with gathering_warnings():
        prompt = prompt_of(header, request)
    ids, format = header.tokenizer.encode(reply), prompt.reply_format
    if not header.stop_ids.intersection(ids[-1:]):
        end = format.end_of_calls if prompt.parse(reply).tool_calls else ""
        id = header.tokenizer.vocabulary.ids.get(end)
        ids.append(id if id in header.stop_ids else header.tokenizer.vocabulary.roles["eot"])
    return len(prompt.tokens) - 1, ids


def byte_vocabulary(template: Template) -> dict[str, Any]:
    """The 256 bytes, and the template's markers. Those inside a reply are printed, as in most models."""
    format = template.reply_format()
    within = [tag for tag in TAG.findall(format.markers) if "⟨" not in tag]
    turns = [t for t in TAG.findall(template.source) if is_unmistakable(t) or is_in_capitals(t)]
    turns = [tag for tag in ("<s>", "</s>", *format.ends, *turns) if tag not in within]
    types = dict.fromkeys(turns, TokenType.CONTROL) | dict.fromkeys(within, TokenType.USER_DEFINED)
    types |= {spell(bytes([byte])): TokenType.NORMAL for byte in range(256)}
    tokens, ends = [*types, "zq"], [*format.ends, "</s>"]
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [*map(int, types.values()), int(TokenType.NORMAL)],
        "merges": ["z q"],  # llama.cpp wants at least one
        "bos_token_id": 0,
        "eos_token_id": 1,
        "eot_token_id": tokens.index(ends[0]),
        "eom_token_id": tokens.index(format.end_of_calls or ends[0]),
    }
    described = {"general.architecture": "gpt2", "general.name": "reciter"}
    described["tokenizer.chat_template"] = template.source
    return described | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _weights(size: int, wanted: list[int]) -> dict[str, Floats]:
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (size, WIDTH))  # [vocabulary, WIDTH]
    arrays = {
        "token_embd.weight": np.zeros_like(codes),
        "position_embd.weight": codes[wanted],
        "output.weight": codes,
    }
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        arrays |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        rows = 3 * WIDTH if name == "attn_qkv" else WIDTH
        arrays[f"blk.0.{name}.weight"] = np.zeros((rows, WIDTH))
        arrays[f"blk.0.{name}.bias"] = np.zeros(rows)
    return arrays


def made_up_file(metadata: Mapping[str, Any], arrays: Mapping[str, Floats]) -> GGUFFile:
    tensors = {name: Tensor.from_array(name, array) for name, array in arrays.items()}
    stored = {key: to_stored(key, value) for key, value in metadata.items()}
    return GGUFFile(metadata["general.name"], stored, lambda: tensors)
