"""Writing a model's weights in a smaller format."""
