"""llama-server's routes, over the one generation loop.

A request goes: app -> generation -> fields -> requests -> worker -> replies.
`launch` starts the server. `info` answers the routes that do not generate.
"""
