"""Text to token ids and back, with the same result as llama.cpp."""
