import pytest

from llmlab.cache.reuse import plan_reuse


@pytest.mark.parametrize(
    ("cached", "prompt", "reused", "evaluated"),
    [
        ([], [1, 2], 0, 2),
        ([1, 2], [1, 2, 3, 4], 2, 2),
        ([1, 2], [1, 2], 1, 1),
        ([1, 2, 3, 4], [1, 2], 1, 1),
        ([1, 2, 3], [1, 9, 3], 1, 2),
        ([1], [1], 0, 1),
    ],
)
def test_plan(cached, prompt, reused, evaluated):
    plan = plan_reuse(cached, prompt)
    assert (plan.reused, plan.evaluated) == (reused, evaluated)
