"""Qwen 2 is a Llama with biases and the other RoPE layout. Qwen 3 has norms in place of the biases."""

from dataclasses import replace

from llmlab.ops.rope import rotate_halves
from llmlab.transformer import experts, feed_forward, parts
from llmlab.transformer.families.llama import LLAMA

QWEN2 = replace(LLAMA, rotate=rotate_halves, feed_forward=feed_forward.gated)
QWEN3 = replace(QWEN2, head_norm=parts.head_rms_norm)
QWEN3_MOE = replace(QWEN3, feed_forward=experts.mixture)
