"""Turning a Hugging Face checkpoint into a GGUF file that llama.cpp loads too."""
