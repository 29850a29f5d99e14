"""Fetching a model's bytes: from Hugging Face, or from any web server."""
