"""The routes that do not generate. None of them reveals the text of another client's request."""

import time
from dataclasses import dataclass, field
from typing import Any

from llmlab.models.overview import overview
from llmlab.prompts.apis import MESSAGES, as_chat_request
from llmlab.records.run import Request
from llmlab.sampling.settings import RANDOM_SEED
from llmlab.server.fields import Chat, Detokenize, Generation, Scales, Tokenize, read
from llmlab.server.http import Json
from llmlab.server.replies import BUILD, joined, public_settings
from llmlab.server.requests import RequestReader, ids_of
from llmlab.server.worker import Worker
from llmlab.tokenizer.token import Token


@dataclass(frozen=True)
class Info:
    reader: RequestReader
    worker: Worker
    name: str
    usual: Request  # the settings of a request that gives none of its own
    started: int = field(default_factory=lambda: int(time.time()))

    def props(self) -> Json:
        context, model = self.reader.context, self.reader.context.model
        params = public_settings(self.usual, Generation())
        params["speculative.types"] = context.scheduler.draft_type
        params |= {"seed": RANDOM_SEED} if self.reader.defaults.get("seed") is None else {}
        return {
            "default_generation_settings": {"params": params, "n_ctx": context.n_ctx},
            "total_slots": len(context.slots),
            "model_alias": self.name,
            "model_path": model.file.location,
            "modalities": {"vision": model.tiling is not None, "audio": False},
            "endpoint_slots": True,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "chat_template": model.template.source,
            "bos_token": model.tokenizer.vocabulary.role_text("bos"),
            "eos_token": model.tokenizer.vocabulary.role_text("eos"),
            "build_info": BUILD,
            "is_sleeping": False,
        }

    def models(self) -> Json:
        facts = overview(self.reader.context.model.file)
        meta = {
            "n_vocab": facts.vocabulary_size,
            "n_ctx": self.reader.context.n_ctx,
            "n_ctx_train": facts.trained_length,
            "n_embd": facts.width,
            "n_params": facts.parameters,
            "size": facts.file_bytes,
        }
        entry = {"id": self.name, "object": "model", "created": self.started, "owned_by": "llmlab"}
        as_ollama = {"name": self.name, "model": self.name, "capabilities": ["completion"]}
        return {"object": "list", "data": [entry | {"meta": meta}], "models": [as_ollama]}

    def count_tokens(self, body: Json) -> Json:
        """Anthropic's route for the length of a request's prompt."""
        prompt = self.reader.chat_prompt(read(Chat, as_chat_request(body, MESSAGES)))
        return {"input_tokens": len(prompt.tokens)}

    def slots(self) -> list[Json]:
        context = self.reader.context
        busy = {task.sequence.slot: task for task in self.worker.tasks}
        drafts = context.scheduler.draft_type != "none"
        slots: list[Json] = []
        for slot in context.slots:
            entry = {"id": slot.number, "n_ctx": context.n_ctx, "speculative": drafts}
            slots.append(entry | {"is_processing": slot in busy})
            if task := busy.get(slot):
                limit, done = task.sequence.request.rules.max_tokens, task.work.tokens
                progress = {"n_remain": -1 if limit is None else limit - done, "n_decoded": done}
                slots[-1] |= {"next_token": [{"has_next_token": True, **progress}]}
        return slots

    def adapters(self) -> list[Json]:
        model = self.reader.context.model
        scales = model.lora_scales if (own := self.reader.defaults.get("lora")) is None else own
        return [
            {
                "id": id,
                "path": each.file.location,
                "scale": scale,
                "task_name": "",
                "prompt_prefix": "",
            }
            for id, (each, scale) in enumerate(zip(model.adapters, scales, strict=True))
        ]

    def set_adapters(self, given: Any) -> Json:
        """Set the scales for later requests that give none of their own."""
        self.reader.defaults["lora"] = self.reader.scales(read(Scales, {"lora": given}).lora)
        return {"success": True}

    def metrics(self) -> dict[str, float]:
        context, tasks = self.reader.context, self.worker.tasks
        running = sum(task.sequence.slot is not None for task in tasks)
        cached = sum(len(slot.cache) for slot in context.slots)
        return self.worker.meter.readings() | {
            "requests_processing": running,
            "requests_deferred": len(tasks) - running,
            "kv_cache_tokens": cached,
            "kv_cache_usage_ratio": cached / (context.n_ctx * len(context.slots)),
        }

    def tokenize(self, given: Json) -> Json:
        fields, tokenizer = read(Tokenize, given), self.reader.context.model.tokenizer
        ids = ids_of(tokenizer, "content", fields.content, fields.add_special, fields.parse_special)
        if not fields.with_pieces:
            return {"tokens": ids}
        pieces = {t.id: {"id": t.id, "piece": _piece(t)} for t in tokenizer.tokens(set(ids))}
        return {"tokens": [pieces[id] for id in ids]}

    def detokenize(self, given: Json) -> Json:
        tokenizer = self.reader.context.model.tokenizer
        ids = tokenizer.check_ids(read(Detokenize, given).tokens, "tokens")
        return {"content": joined(tokenizer.tokens(ids))}

    def apply_template(self, given: Json) -> Json:
        fields = read(Chat, given)
        prompt = self.reader.chat_prompt(fields)
        # The text alone would not show which spellings of control tokens stay text.
        return {"prompt": prompt.text} | ({"tokens": prompt.ids} if fields.return_tokens else {})


def _piece(token: Token) -> str | list[int]:
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return [*token.piece]
