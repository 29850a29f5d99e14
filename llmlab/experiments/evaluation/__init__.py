"""Measuring accuracy under several prompt formats.

`items.py` reads the questions, `formats.py` makes their prompts, `running.py` asks the model, and
`result.py` holds the answers, with the tests of `statistics.py`. `progress.py` lets it resume.
"""
