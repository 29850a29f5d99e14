"""From a request to token ids, using only the file's header: no weights are read here.

`header.py` is the way in, and `chat.py` has the steps from messages to tokens.
`cache_use.py` says why a prompt missed the KV cache.
"""
