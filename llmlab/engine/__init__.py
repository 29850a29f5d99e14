"""The generation loop.

A `Sequence` is one request. The scheduler's `step()` gives each one a slot, runs a forward pass
over their new tokens, and lets each sample its next token. Start with `scheduler.py`.
"""
