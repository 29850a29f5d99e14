"""Measurements that take many passes through a model."""
