"""The KV cache: what it stores, and how much of it a new prompt can use."""
