"""Runs from a model that is served somewhere else. `remote.py` is the way in."""
