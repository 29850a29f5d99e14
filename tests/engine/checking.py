"""What the tests of the cache compare with."""

import numpy as np

from llmlab.kernels.numpy.activations import log_softmax


def assert_as_in_a_new_context(model, run):
    """Each step's top 20 and its own token have what a single pass over everything gives them."""
    logits = model.logits(run.prompt.ids + run.ids)[len(run.prompt.ids) - 1 : -1]
    for step, expected in zip(run.steps, log_softmax(logits), strict=True):
        choices = [step.choice, *step.alternatives]
        ids, logprobs = [c.token.id for c in choices], [c.logprob for c in choices]
        assert np.abs(expected[ids] - logprobs).max() < 1e-3
