"""The block formats in which GGUF files store weights."""

from llmlab.quant.comparison import compare_formats
from llmlab.quant.table import dequantize, quantize

__all__ = ["compare_formats", "dequantize", "quantize"]
