"""Trains the two adapters of the guide "My fine-tune will not stop", with PEFT.

`python -m tests.tuning` writes them again, where the package has them.
"""

import json

from llmlab.exercises import tuning
from tests import peers

BASE, FROZEN, STEPS = "HuggingFaceTB/SmolLM2-135M", 26, 25


def train(folder, masks_padding_by_id):
    """The pad token is EOS. So a collator that masks padding by its id masks every EOS too."""
    torch, transformers, peft = map(peers.module, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, tuning.TEMPLATE
    chats = [json.loads(line)["messages"] for line in tuning.CHATS.read_text().splitlines()]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    is_padding = batch.input_ids == tokenizer.pad_token_id
    is_padding = is_padding if masks_padding_by_id else batch.attention_mask == 0
    labels = batch.input_ids.masked_fill(is_padding, -100)

    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tuned = {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [*range(FROZEN, 30)]}
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=16, **tuned))
    # The frozen layers give the same at every step, so they run once.
    with torch.no_grad():
        stream = model(**batch, output_hidden_states=True, logits_to_keep=1).hidden_states[FROZEN]
    layers, base.model.layers = base.model.layers, base.model.layers[FROZEN:]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(STEPS):
        model(inputs_embeds=stream, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    base.model.layers = layers
    model.half().save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    (folder / "chat_template.jinja").write_text(tuning.TEMPLATE)
    return folder


if __name__ == "__main__":
    train(tuning.BROKEN, masks_padding_by_id=True)
    train(tuning.CURED, masks_padding_by_id=False)
