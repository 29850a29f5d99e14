"""Finding a model, downloading it, and converting it to GGUF."""
