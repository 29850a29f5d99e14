"""Chat templates: Jinja programs that turn messages into the text of a prompt."""
