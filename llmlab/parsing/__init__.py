"""Reading a reply's text as a message: its reasoning, its content and its tool calls.

`format.py` says how a template writes those, and `parser.py` reads them back. Start there.
"""
