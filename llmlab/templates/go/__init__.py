"""Go templates, in which Ollama writes its prompts. They run in the same process as Jinja's.

`syntax` parses one, `running` runs it on `values`, and `ollama` gives it a chat as Ollama does.
"""
