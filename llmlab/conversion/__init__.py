"""Writing GGUF files: from a Hugging Face checkpoint, and in a smaller format."""
