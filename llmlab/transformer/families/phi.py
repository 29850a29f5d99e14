"""Phi-2 is GPT-2 with parallel wiring and partial RoPE. Phi-3 is a Llama with stacked matrices."""

from dataclasses import replace

from llmlab.ops.rope import rotate_halves
from llmlab.transformer import blocks, embedding, feed_forward
from llmlab.transformer.families.gpt2 import GPT2
from llmlab.transformer.families.llama import LLAMA

PHI2 = replace(
    GPT2,
    embed=embedding.plain,
    block=blocks.parallel,
    rotate=rotate_halves,
    needs=("output.weight", "output.bias"),
    each_layer_needs=("attn_output.bias", "ffn_up.bias", "ffn_down.bias"),
)
# Its files name a sliding window, which llama.cpp does not apply. Neither does this.
PHI3 = replace(LLAMA, rotate=rotate_halves, feed_forward=feed_forward.fused_gated)
