"""The KV cache: what it stores, and how much of it a new prompt can reuse.

`memory.py` has the kinds of memory that a layer can have, and `kv.py` holds them for one sequence.
`engine/slots.py` acts on the count of reusable tokens, and `prompts/cache_use.py` says why the rest missed.
"""
