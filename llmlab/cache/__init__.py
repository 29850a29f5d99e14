"""The KV cache: what it stores, and how much of it a new prompt can reuse.

`engine/slots.py` acts on that count, and `prompts/cache_use.py` says why the rest missed.
"""
