"""From logits to one token: a chain of samplers, then a draw."""
