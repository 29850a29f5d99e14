"""Where in its prompt's pictures a model looked, for each token of a reply."""

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.engine.prefill import run_together
from llmlab.errors import InputError
from llmlab.images.tiling import ImageId
from llmlab.layers.batch import Chunk, Hook
from llmlab.records.run import Run


def image_attention(run: Run) -> Floats:  # [steps, image positions]
    """The attention that each step paid to each of those, as the mean of all the layers and heads."""
    model, prompt, own = run.require_model(), run.prompt.ids, run.request.hooks
    places = [place for place, id in enumerate(prompt) if isinstance(id, ImageId)]
    if not places or run.shifts or not run.steps:
        raise InputError("This needs a reply to a prompt with an image, and no context shift.")
    decoder, first = model.decoder, len(prompt) - 1  # the position that chose the first token
    total = np.zeros((len(run.steps), len(places)), np.float32)

    def keeper(name: str) -> Hook:
        def keep(weights: Floats, positions: Ints) -> Floats:  # [heads, tokens, positions]
            weights = own[name](name, weights, positions) if name in own else weights
            total[positions - first] += weights[:, :, places].mean(axis=0)
            return weights

        return Hook(keep, takes_positions=True)

    names = [f"blk.{layer}.attention" for layer in decoder.attention_layers]
    cache, hooks = decoder.new_cache(run.request.n_ctx or 0), {name: keeper(name) for name in names}
    run_together(decoder, model.kernels, [Chunk(cache, prompt[:first], own)])
    run_together(
        decoder, model.kernels, [Chunk(cache, [prompt[first], *run.ids[:-1]], {**own, **hooks})]
    )
    return total / len(names)
