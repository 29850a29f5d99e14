"""Joins the stages: a model, a context, and the one loop that generates."""
