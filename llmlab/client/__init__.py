"""Runs from a model that is served somewhere else. `connect.py` is the way in, and gives a `Remote`."""
