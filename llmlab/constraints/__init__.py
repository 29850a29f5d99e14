"""Constrained decoding: before each token is drawn, ban every token that would break a grammar.

A JSON schema, a GBNF grammar and a template's tool calls are each written as a grammar in Lark
notation (`grammar.py`). The library llguidance finds the tokens that fit (`guide.py`).
"""
