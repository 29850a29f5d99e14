"""The doctor: it checks a model's chat template, vocabulary and stop tokens, or a run, for faults."""
