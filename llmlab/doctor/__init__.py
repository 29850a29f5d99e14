"""The doctor: it holds the template, the vocabulary, the stop set and a run together, and names faults."""
