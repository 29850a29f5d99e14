"""llama-server's routes, over the one generation loop.

    guard -> app -> fields -> orders -> worker -> native, compatible

`launch` starts it all. `about` and `metrics` answer the routes that do not generate.
"""
