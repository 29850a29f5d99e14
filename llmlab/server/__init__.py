"""An HTTP server with llama-server's routes, on the same generation loop as `Context`.

A request goes: app -> generation -> fields -> requests -> worker -> replies.
`launch` starts the server, `info` answers the routes that do not generate, and `http` has the helpers.

The proxy is apart from those: `relay` passes requests on to another server, and `proxy` explains them.
"""
