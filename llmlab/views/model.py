"""What a model is, at a glance."""

from collections import Counter

from markupsafe import Markup

from llmlab.engine.model import Model
from llmlab.views import words
from llmlab.views.page import fill


def model_view(model: Model) -> Markup:
    metadata, tensors = model.file.metadata, model.file.tensors.values()
    architecture = metadata.get("general.architecture")
    types = Counter(tensor.type for tensor in tensors).most_common()
    facts = {
        "Architecture": architecture,
        "Parameters": f"{sum(tensor.size for tensor in tensors):,}",
        "Weights": words.size(sum(tensor.nbytes for tensor in tensors)),
        "Tensors": ", ".join(f"{number} {type}" for type, number in types),
        "Layers": metadata.get(f"{architecture}.block_count"),
        "Width": metadata.get(f"{architecture}.embedding_length"),
        "Trained length": metadata.get(f"{architecture}.context_length"),
        "Vocabulary": len(metadata.get("tokenizer.ggml.tokens", ())),
    }
    return fill("facts", title=model.name, facts=[fact for fact in facts.items() if fact[1]])
