"""Reading and writing GGUF, llama.cpp's file format."""

from llmlab.gguf.file import GGUFFile
from llmlab.gguf.reader import read
from llmlab.gguf.tensor import Tensor
from llmlab.gguf.writer import write

__all__ = ["GGUFFile", "Tensor", "read", "write"]
