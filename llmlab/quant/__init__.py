"""The block formats in which GGUF files store weights."""

from llmlab.quant.rows import dequantize, quantize

__all__ = ["dequantize", "quantize"]
