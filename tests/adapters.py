"""LoRA adapters with random weights."""

import numpy as np
from safetensors.numpy import save_file

import llmlab
from tests import checkpoints, peers, tiny

TARGETS = ("attn_q", "attn_v", "ffn_down")


def write_gguf(path, base, targets=TARGETS, seed=0, **metadata):
    """For every matrix of `base` whose name has one of the targets."""
    random, arrays = np.random.default_rng(seed), {}
    for name, tensor in base.file.tensors.items():
        if name.endswith(tuple(f"{target}.weight" for target in targets)):
            *stack, outputs, inputs = tensor.shape
            arrays[f"{name}.lora_a"] = random.normal(0, 0.1, (*stack, 4, inputs))
            arrays[f"{name}.lora_b"] = random.normal(0, 0.1, (*stack, outputs, 4))
    own = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    own["general.architecture"] = base.file.metadata["general.architecture"]
    return tiny.write(path, own | metadata, arrays)


def write_peft(base, folder, ids, new_tokens=0, **config):
    """Saves one with PEFT, and gives PEFT's logits with it."""
    torch, transformers, peft = map(peers.module, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    tuned = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    with torch.no_grad():
        for weights in (each for each in tuned.parameters() if each.requires_grad):
            weights += 0.05 * torch.randn_like(weights)
        tuned.save_pretrained(folder)
        return tuned(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def write_by_hand(folder, base):
    """A PEFT folder for `checkpoints.write_llama`, which needs no PEFT."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    checkpoints.write_json(folder / "adapter_config.json", config)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight".format
    arrays = {name("A"): np.ones((2, 64), np.float32), name("B"): np.ones((64, 2), np.float32) / 99}
    save_file(arrays, folder / "adapter_model.safetensors")


def converted(folder, **options):
    return llmlab.convert(folder, folder.with_suffix(".gguf"), "f32", **options)
