"""Turning a Hugging Face checkpoint into a GGUF file that llama.cpp loads too."""

from llmlab.sources.conversion.converter import OUTTYPES, convert

__all__ = ["OUTTYPES", "convert"]
