"""The parts of a transformer. Each is a small object that holds its weights and can be called.

Start with `decoder.py`, which has the whole forward pass. `models/` puts the parts together.
"""
