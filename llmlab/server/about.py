"""The routes that do not generate. None of them shows a word of any other request."""

import time
from dataclasses import dataclass, field

from llmlab.engine.overview import overview
from llmlab.engine.request import Request
from llmlab.sampling.settings import RANDOM_SEED
from llmlab.server import parts
from llmlab.server.compatible import BUILD
from llmlab.server.fields import Chat, Detokenize, Generation, Tokenize, read
from llmlab.server.orders import Desk, ids_of
from llmlab.server.wire import Json
from llmlab.server.worker import Worker
from llmlab.tokenizer.token import Token


@dataclass(frozen=True)
class About:
    desk: Desk
    worker: Worker
    name: str
    usual: Request  # what a request that sets nothing comes to
    started: int = field(default_factory=lambda: int(time.time()))

    def props(self) -> Json:
        context, model = self.desk.context, self.desk.context.model
        params = parts.public_settings(self.usual, Generation())
        params |= {"seed": RANDOM_SEED} if self.desk.defaults.get("seed") is None else {}
        return {
            "default_generation_settings": {"params": params, "n_ctx": context.n_ctx},
            "total_slots": len(context.slots),
            "model_alias": self.name,
            "model_path": model.file.location,
            "modalities": {"vision": False, "audio": False},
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
        facts = overview(self.desk.context.model.file)
        meta = {
            "n_vocab": facts.vocabulary_size,
            "n_ctx": self.desk.context.n_ctx,
            "n_ctx_train": facts.trained_length,
            "n_embd": facts.width,
            "n_params": facts.parameters,
            "size": facts.file_bytes,
        }
        entry = {"id": self.name, "object": "model", "created": self.started, "owned_by": "llmlab"}
        as_ollama = {"name": self.name, "model": self.name, "capabilities": ["completion"]}
        return {"object": "list", "data": [entry | {"meta": meta}], "models": [as_ollama]}

    def slots(self) -> list[Json]:
        context = self.desk.context
        busy = {ticket.job.slot: ticket for ticket in self.worker.tickets}
        slots: list[Json] = []
        for slot in context.slots:
            entry = {"id": slot.number, "n_ctx": context.n_ctx, "speculative": False}
            slots.append(entry | {"is_processing": slot in busy})
            if ticket := busy.get(slot):
                limit, done = ticket.job.request.rules.max_tokens, ticket.work.tokens
                progress = {"n_remain": -1 if limit is None else limit - done, "n_decoded": done}
                slots[-1] |= {"next_token": [{"has_next_token": True, **progress}]}
        return slots

    def metrics(self) -> dict[str, float]:
        context, tickets = self.desk.context, self.worker.tickets
        seated = sum(ticket.job.slot is not None for ticket in tickets)
        cached = sum(len(slot.cache) for slot in context.slots)
        return self.worker.meter.readings() | {
            "requests_processing": seated,
            "requests_deferred": len(tickets) - seated,
            "kv_cache_tokens": cached,
            "kv_cache_usage_ratio": cached / (context.n_ctx * len(context.slots)),
        }

    def tokenize(self, given: Json) -> Json:
        fields, tokenizer = read(Tokenize, given), self.desk.context.model.tokenizer
        ids = ids_of(tokenizer, "content", fields.content, fields.add_special, fields.parse_special)
        if not fields.with_pieces:
            return {"tokens": ids}
        pieces = {t.id: {"id": t.id, "piece": _piece(t)} for t in tokenizer.tokens(set(ids))}
        return {"tokens": [pieces[id] for id in ids]}

    def detokenize(self, given: Json) -> Json:
        tokenizer = self.desk.context.model.tokenizer
        ids = tokenizer.check_ids(read(Detokenize, given).tokens, "tokens")
        return {"content": parts.joined(tokenizer.tokens(ids))}

    def apply_template(self, given: Json) -> Json:
        fields = read(Chat, given)
        prompt = self.desk.chat_prompt(fields)
        # The text alone would not show which spellings of control tokens stay text.
        return {"prompt": prompt.text} | ({"tokens": prompt.ids} if fields.return_tokens else {})


def _piece(token: Token) -> str | list[int]:
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return [*token.piece]
