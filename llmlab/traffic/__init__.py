"""A client's requests over time, from a log or from the proxy: what was read again, and why.

`log` reads the rows, and `session` follows them through a model of the server's cache. For that,
`reader` makes their prompts, `conversations` finds what each goes on from, and `misses` names the cause.
"""
