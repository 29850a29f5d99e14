"""From logits to one token: a chain of filters, then a draw."""
