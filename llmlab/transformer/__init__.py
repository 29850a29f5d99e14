"""The decoder: from token ids to logits."""
