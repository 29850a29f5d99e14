from llmlab.cli import as_a_process

raise SystemExit(as_a_process())
