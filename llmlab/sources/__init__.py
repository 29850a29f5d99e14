"""Opening whatever a user calls a model: a file, a folder, a repository, a URL or an Ollama name."""
