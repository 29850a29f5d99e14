"""Turning a Hugging Face checkpoint into a GGUF file that llama.cpp loads too."""

from llmlab.sources.conversion.checkpoint import Checkpoint
from llmlab.sources.conversion.converter import OUTTYPES, convert, open_checkpoint

__all__ = ["OUTTYPES", "Checkpoint", "convert", "open_checkpoint"]
