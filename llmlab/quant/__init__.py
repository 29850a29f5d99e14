"""The block formats in which GGUF files store weights."""

from llmlab.quant.comparison import CustomFormat, compare_formats
from llmlab.quant.table import dequantize, quantize

__all__ = ["CustomFormat", "compare_formats", "dequantize", "quantize"]
