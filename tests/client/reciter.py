"""A model that writes a given script, so that a real server has a thought and a tool call to parse.

It is a GPT-2 whose token embeddings and block are zero, so each position alone decides its token.
"""

import numpy as np

import llmlab
from tests import tiny

WIDTH, LENGTH = 64, 512
MARKERS = [(text, 4) for text in ("<think>", "</think>", "<tool_call>", "</tool_call>")]
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system' }}{% for t in tools %} {{ t.function.name }}{% endfor %}
{{- '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}
{%- if m.reasoning_content %}{{ '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif %}
{{- m.content }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
{{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think></think>' }}{% endif %}{% endif %}"""


def reciter(path, request, script):
    """It answers `request` with `script`, and then ends its turn."""
    metadata = {
        "general.architecture": "gpt2",
        "gpt2.block_count": 1,
        "gpt2.context_length": LENGTH,
        "gpt2.embedding_length": WIDTH,
        "gpt2.feed_forward_length": WIDTH,
        "gpt2.attention.head_count": 2,
        "gpt2.attention.layer_norm_epsilon": 1e-5,
        "tokenizer.chat_template": TEMPLATE,
        **tiny.vocabulary(MARKERS),
    }
    size = len(metadata["tokenizer.ggml.tokens"])
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (size, WIDTH))
    arrays = {"token_embd.weight": np.zeros_like(codes), "output.weight": codes}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        arrays |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        rows = 3 * WIDTH if name == "attn_qkv" else WIDTH
        arrays[f"blk.0.{name}.weight"] = np.zeros((rows, WIDTH))
        arrays[f"blk.0.{name}.bias"] = np.zeros(rows)

    def write(path, wanted):
        return llmlab.load(
            tiny.write(path, metadata, arrays | {"position_embd.weight": codes[wanted]})
        )

    wanted = np.full(LENGTH, tiny.END)
    blank = write(path.with_suffix(".blank"), wanted)
    start, ids = len(blank.request(request).ids) - 1, blank.tokenizer.encode(script)
    wanted[start : start + len(ids)] = ids
    return write(path, wanted)
